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


def record_commands(page):
    commands = []
    page.on(
        "websocket", lambda socket: socket.on("framesent", lambda f: commands.append(json.loads(f)))
    )
    return commands
