// The playground: connects the page's controls to the conversation.

import { Client } from "../tokenwire.js";
import { element } from "./format.js";
import { askForKey, currentKey } from "./key.js";
import { scrollToEnd } from "./scroll.js";
import { readSettings } from "./settings.js";
import { allTabs, thisTab } from "./storage.js";
import { follow, newTurn } from "./turn.js";
import { createView, describe, draw } from "./view.js";

const CHAT_IDEAS = [
  "Explain how a rainbow forms",
  "Write a Python function that checks for primes",
  "Tell me a story about a lighthouse keeper",
];
const TEXT_IDEAS = ["Once upon a time", "The history of the telegraph begins"];
const POLL_INTERVAL = { empty: 1000, serving: 10_000 };

const $ = (id) => document.getElementById(id);
const client = () => new Client({ token: currentKey() });
const turns = thisTab.read("turns", []);
const views = new WeakMap();
let models = [];
let wanted = allTabs.read("model"); // outlives a restart of its worker
let stream = null;
let frame = null;
let asking = null;

const busy = () => turns.at(-1)?.ended === false;
const chosenModel = () => models.find((model) => model.id === $("model").value);
const save = () => thisTab.write("turns", turns);
// The model list and a reply may both be refused, and one answer does for both.
const needKey = () => (asking ??= askForKey().finally(() => (asking = null)));

/** Replaces the turns from `index` on with a new one. False if it can't be sent. */
function send(prompt, index = turns.length) {
  const model = chosenModel();
  const settings = model && !busy() && prompt.trim() && readSettings();
  if (!settings) return false;
  wanted = model.id;
  for (const dropped of turns.splice(index)) views.get(dropped).remove();
  const turn = newTurn(prompt, turns, model, settings);
  turns.push(turn);
  show(turn);
  run(turn);
  scrollToEnd();
  return true;
}

function show(turn) {
  const retry = () => send(turn.prompt, turns.indexOf(turn)) && $("prompt").focus();
  const view = createView(turn, retry);
  views.set(turn, view);
  $("turns").append(view);
  draw(view, turn);
}

async function run(turn) {
  const clock = setInterval(redrawSoon, 500); // silence has to show too
  while (!turn.ended) {
    stream = follow(client(), turn, redrawSoon);
    if (turn.stopping) stop();
    save();
    redraw();
    try {
      await stream.finished();
    } catch (error) {
      if (error.code === "unauthorized" && turns.includes(turn)) {
        await needKey();
        continue;
      }
      turn.error = error.message;
    }
    Object.assign(turn, { ended: true, draft: "", request: undefined });
  }
  clearInterval(clock);
  if (!turns.includes(turn)) return;
  save();
  redraw();
  $("announcer").textContent = `${describe(turn)[1]}. ${turn.error ?? turn.text}`;
}

function stop() {
  if (!busy()) return;
  turns.at(-1).stopping = true;
  stream.stop();
  redraw();
}

function redrawSoon() {
  frame ??= requestAnimationFrame(redraw);
}

function redraw() {
  frame = null;
  const turn = turns.at(-1);
  $("welcome").hidden = Boolean(turn);
  if (turn) draw(views.get(turn), turn);
  if (document.activeElement === $(busy() ? "send" : "stop")) $("prompt").focus();
  $("stop").hidden = !busy();
  $("send").hidden = busy();
  $("send").disabled = !chosenModel() || !$("prompt").value.trim();
}

function fitPrompt() {
  $("prompt").style.height = "auto";
  $("prompt").style.height = `${$("prompt").scrollHeight}px`;
  redraw();
}

function modelChanged() {
  const chats = chosenModel()?.chat_template ?? true;
  $("prompt").placeholder = chats ? "Send a message" : "Begin a text for the model to continue";
  $("system").disabled = !chats;
  const ideas = (chats ? CHAT_IDEAS : TEXT_IDEAS).map((idea) => {
    const button = element("button", "", idea);
    button.disabled = !chosenModel();
    button.addEventListener("click", () => send(idea) && $("prompt").focus());
    return button;
  });
  $("ideas").replaceChildren(...ideas);
  redraw();
}

function showModels(served, notice) {
  $("notice").textContent = served.length ? "" : notice;
  const names = (list) => list.map((model) => model.id).join();
  if ($("model").length && names(served) === names(models)) return; // or an open list would close
  wanted ??= chosenModel()?.id;
  models = served;
  const options = models.map(({ id }) => new Option(shortName(id), id, false, id === wanted));
  $("model").replaceChildren(...(models.length ? options : [new Option("No model", "")]));
  $("model").disabled = !models.length;
  modelChanged();
}

/** A phone has no room for a model's owner or folder. */
function shortName(id) {
  const tail = (name) => name.split("/").findLast(Boolean);
  return models.filter((model) => tail(model.id) === tail(id)).length > 1 ? id : tail(id);
}

async function watchModels() {
  while (true) {
    try {
      showModels(await client().models(), "Waiting for a worker to load its model");
    } catch (error) {
      if (error.code === "unauthorized") {
        await needKey();
        continue;
      }
      showModels([], error.message);
    }
    const interval = POLL_INTERVAL[models.length ? "serving" : "empty"];
    await new Promise((resolve) => setTimeout(resolve, interval));
  }
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (send($("prompt").value)) $("prompt").value = "";
  fitPrompt();
});
$("prompt").addEventListener("input", fitPrompt);
$("prompt").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  $("composer").requestSubmit();
});
$("stop").addEventListener("click", stop);
$("new").addEventListener("click", () => {
  stop();
  turns.length = 0;
  $("turns").replaceChildren();
  $("announcer").textContent = "";
  save();
  redraw();
  $("prompt").focus();
});
$("model").addEventListener("change", () => {
  wanted = $("model").value;
  allTabs.write("model", wanted);
  modelChanged();
});
addEventListener("keydown", (event) => {
  const closesSomething = document.querySelector(":popover-open, dialog[open]");
  if (event.key === "Escape" && !event.isComposing && !closesSomething) stop();
});
// A phone may discard a hidden tab without a pagehide.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);

turns.forEach(show);
showModels([], "");
if (busy()) run(turns.at(-1));
watchModels();
