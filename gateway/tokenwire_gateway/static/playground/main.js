// The playground: connects the page's controls to the conversation.

import { Client } from "../tokenwire.js";
import { hasUnsent, setUnsent, suitsModel, unsent } from "./composer.js";
import { element } from "./format.js";
import { dropOldImages } from "./images.js";
import { currentKey, needKey } from "./key.js";
import { chosenModel, keepChoice, readsImages, refreshModels, watchModels } from "./models.js";
import { firstKept, historyOf, requestFor } from "./request.js";
import { scrollToEnd } from "./scroll.js";
import { readSettings } from "./settings.js";
import { thisTab } from "./storage.js";
import { end, follow, fromText, newTurn, outageEnded, turnFrom } from "./turn.js";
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
function send(message, replaced, first) {
  if (busy() && turns.at(-1).stopping) finish(turns.at(-1));
  const model = chosenModel();
  const settings = model && !busy() && suitsModel(message) && readSettings();
  if (!settings) return false;
  keepChoice();
  begin(newTurn(message, { model, ...settings, first: first ?? firstKept(turns) }), replaced);
  return true;
}

function begin(turn, replaced) {
  if (turns.length) turns.at(-1).setback = undefined;
  if (replaced) views.get(turns.pop()).element.remove();
  turns.push(Object.assign(turn, { replaced }));
  show(turn);
  redrawAll();
  run(turn);
  scrollToEnd();
}

function show(turn) {
  const history = () => historyOf(turns.slice(0, -1), turn.first);
  const thenFocus = (action) => (argument) => {
    action(argument);
    $("prompt").focus();
  };
  const view = new TurnView(turn, {
    isLatest: () => turn === turns.at(-1),
    isHistory: () => historyOf(turns, firstKept(turns)).includes(turn),
    hasHistory: () => history().length > 0,
    retry: thenFocus(() => send(turn, turn)),
    goOn: thenFocus((point) => {
      const settings = readSettings();
      if (settings) begin(turnFrom(turn, settings.options, point), turn);
    }),
    hurry: thenFocus(() => {
      turn.hurried = true;
      stream?.endThinking();
      redrawAll();
    }),
    makeRoom: thenFocus(() => {
      const lastLeftOut = history()[Math.ceil(history().length / 2) - 1];
      send(turn, turn, turns.indexOf(lastLeftOut) + 1);
    }),
    edit: thenFocus(() => {
      const { prompt, images } = unsent();
      views.get(turns.pop()).element.remove();
      setUnsent({
        prompt: [turn.prompt, prompt].filter(Boolean).join("\n\n"),
        images: [...(turn.images ?? []), ...images],
      });
      redrawAll();
    }),
  });
  views.set(turn, view);
  $("turns").append(view.element);
}

async function run(turn) {
  const clock = setInterval(redrawSoon, 500); // silence has to show too
  const isLatest = () => turn === turns.at(-1);
  while (!turn.ended) {
    stream = null;
    const request = turn.unaccepted && (await requestFor(turn, turns.slice(0, -1)));
    if (turn.ended) break;
    const client = new Client({ token: currentKey() });
    const current = (stream = follow(client, turn, request, { changed: redrawSoon, isLatest }));
    if (turn.hurried) current.endThinking();
    if (turn.stopping) stop();
    save();
    redraw();
    const error = await current.finished().then(() => null, (failure) => failure);
    if (turn.ended) break;
    // The server holds a reply that it has accepted, so an outage of any length is waited out.
    const held = !turn.unaccepted && !current.finishReason;
    if (error?.code === "unauthorized") {
      await needKey();
    } else if (turn.origin && `${error?.param} ${error?.message}`.includes("continue_from")) {
      fromText(turn);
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
  if (turn.outage) refreshModels();
  redrawAll();
  $("announcer").textContent = `${describe(turn)[1]}. ${turn.setback ?? turn.error ?? turn.text}`;
}

function stop() {
  if (!busy()) return;
  const turn = turns.at(-1);
  turn.stopping = true;
  stream?.stop();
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
  $("send").disabled = busy() || !chosenModel() || !hasUnsent();
}

/** After a change that may show on earlier turns too. */
function redrawAll() {
  save();
  for (const turn of turns) views.get(turn).draw();
  redraw();
}

function modelChanged() {
  const chats = chosenModel()?.chat_template ?? true;
  $("prompt").placeholder = chats ? "Send a message" : "Begin a text for the model to continue";
  $("system").disabled = !chats;
  $("attach").hidden = !readsImages();
  const ideas = (chats ? CHAT_IDEAS : TEXT_IDEAS).map((prompt) => {
    const button = element("button", "", prompt);
    button.disabled = !chosenModel();
    button.addEventListener("click", () => send({ prompt }) && $("prompt").focus());
    return button;
  });
  $("ideas").replaceChildren(...ideas);
  if (chosenModel()) turns.forEach(outageEnded);
  redrawAll();
}

$("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (hasUnsent() && send(unsent())) setUnsent({ prompt: "", images: [] });
});
$("prompt").addEventListener("input", redraw);
$("stop").addEventListener("click", stop);
$("new").addEventListener("click", () => {
  // Closing stops only a reply that this page began. Any other may be another tab's, of which this
  // one is a copy, and it pauses if nobody watches.
  if (busy()) end(turns.at(-1));
  stream?.close();
  turns.length = 0;
  $("turns").replaceChildren();
  $("announcer").textContent = "";
  redrawAll();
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
if (busy()) run(turns.at(-1));
watchModels(modelChanged);
dropOldImages([...turns, unsent()].flatMap(({ images = [] }) => images.map(({ id }) => id)));
