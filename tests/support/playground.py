"""Shorthands for driving the playground."""

import json

from playwright.sync_api import expect


def visit(page, gateway):
    page.goto(gateway.url)
    expect(page.get_by_label("Model")).to_be_enabled()


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def last(page, part):
    return page.locator(f".turn:last-child .{part}")


def press(page, name):
    page.get_by_role("button", name=name).click()


def ends(page, state):
    expect(last(page, "state")).to_have_text(state)


def contents(command):
    return [message["content"] for message in command["messages"]]


def list_models(page, models):
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": models}))


def record_commands(page):
    commands = []
    page.on(
        "websocket", lambda socket: socket.on("framesent", lambda f: commands.append(json.loads(f)))
    )
    return commands
