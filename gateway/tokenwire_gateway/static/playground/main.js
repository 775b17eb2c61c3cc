// The playground: connects the page's controls to the conversation.

import { Client } from "../tokenwire.js";
import { element } from "./format.js";
import { currentKey, needKey } from "./key.js";
import { chosenModel, keepChoice, watchModels } from "./models.js";
import { scrollToEnd } from "./scroll.js";
import { readSettings } from "./settings.js";
import { thisTab } from "./storage.js";
import { end, follow, isHistory, newTurn } from "./turn.js";
import { describe, TurnView } from "./view.js";

const CHAT_IDEAS = [
  "Explain how a rainbow forms",
  "Write a Python function that checks for primes",
  "Tell me a story about a lighthouse keeper",
];
const TEXT_IDEAS = ["Once upon a time", "The history of the telegraph begins"];
// A stop is usually confirmed within a token. When it is not, the page doesn't wait for it.
const STOP_GRACE = 300;
const PASSING_ERRORS = ["unavailable", "overloaded", "rate_limited"];

const $ = (id) => document.getElementById(id);
const turns = thisTab.read("turns", []);
const views = new WeakMap();
let stream = null;
let frame = null;

const busy = () => turns.at(-1)?.ended === false;
const save = () => thisTab.write("turns", turns);

/** Adds a turn, or puts it in the place of `replaced`, the last one. False if it can't be sent. */
function send(prompt, replaced) {
  const model = chosenModel();
  const settings = model && !busy() && prompt.trim() && readSettings();
  if (!settings) return false;
  keepChoice();
  if (replaced) views.get(turns.pop()).element.remove();
  const turn = { ...newTurn(prompt, turns, model, settings), replaced };
  turns.push(turn);
  show(turn);
  run(turn);
  scrollToEnd();
  return true;
}

function show(turn) {
  const retry = () => send(turn.prompt, turn) && $("prompt").focus();
  function makeRoom() {
    if (!chosenModel()) return;
    const history = turns.slice(0, -1).filter(isHistory);
    for (const old of history.slice(0, Math.ceil(history.length / 2))) {
      old.leftOut = true;
      views.get(old).draw();
    }
    retry();
  }
  function edit() {
    $("prompt").value = [turn.prompt, $("prompt").value].filter(Boolean).join("\n\n");
    views.get(turns.pop()).element.remove();
    save();
    promptChanged();
    $("prompt").focus();
  }
  const hasHistory = () => turns.some((other) => other !== turn && isHistory(other));
  views.set(turn, new TurnView(turn, { retry, makeRoom, edit, hasHistory }));
  $("turns").append(views.get(turn).element);
}

async function run(turn) {
  const clock = setInterval(redrawSoon, 500); // silence has to show too
  const isLatest = () => turn === turns.at(-1);
  while (!turn.ended) {
    const client = new Client({ token: currentKey() });
    const current = (stream = follow(client, turn, { changed: redrawSoon, isLatest }));
    if (turn.stopping) stop();
    save();
    redraw();
    const error = await current.finished().then(() => null, (failure) => failure);
    if (turn.ended) break;
    // The server holds a reply that it has accepted, so an outage of any length is waited out.
    const held = !turn.request && !current.finishReason;
    if (error?.code === "unauthorized" && turns.includes(turn)) {
      await needKey();
    } else if (held && PASSING_ERRORS.includes(error.code)) {
      turn.reconnecting = error.message;
      await new Promise((resolve) => setTimeout(resolve, 1000));
    } else {
      finish(turn, error);
    }
  }
  clearInterval(clock);
}

function finish(turn, error) {
  if (turn.ended) return;
  end(turn, error);
  if (!turns.includes(turn)) return;
  save();
  redraw();
  $("announcer").textContent = `${describe(turn)[1]}. ${turn.error ?? turn.setback ?? turn.text}`;
}

function stop() {
  if (!busy()) return;
  const turn = turns.at(-1);
  turn.stopping = true;
  stream.stop();
  setTimeout(() => finish(turn), STOP_GRACE);
  redraw();
}

function redrawSoon() {
  frame ??= requestAnimationFrame(redraw);
}

function redraw() {
  frame = null;
  const turn = turns.at(-1);
  $("welcome").hidden = Boolean(turn);
  views.get(turn)?.draw();
  if (document.activeElement === $(busy() ? "send" : "stop")) $("prompt").focus();
  $("stop").hidden = !busy();
  $("send").disabled = busy() || !chosenModel() || !$("prompt").value.trim();
}

function promptChanged() {
  thisTab.write("unsent", $("prompt").value);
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

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (send($("prompt").value)) $("prompt").value = "";
  promptChanged();
});
$("prompt").addEventListener("input", promptChanged);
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
addEventListener("keydown", (event) => {
  const closesSomething = document.querySelector(":popover-open, dialog[open]");
  if (event.key === "Escape" && !event.isComposing && !closesSomething) stop();
});
// A phone may discard a hidden tab without a pagehide.
document.addEventListener("visibilitychange", save);
addEventListener("pagehide", save);

turns.forEach(show);
$("prompt").value ||= thisTab.read("unsent", "");
promptChanged();
if (busy()) run(turns.at(-1));
watchModels(modelChanged);
