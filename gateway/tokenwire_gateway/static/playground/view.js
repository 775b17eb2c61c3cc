// Draws one turn: its prompt, its reply and the figures under it.

import { element, ReplyText, setText } from "./format.js";
import { thumbnail } from "./images.js";
import { pointAt, strikeOut } from "./point.js";
import { shown, written } from "./turn.js";

const ENDINGS = {
  eos_token: "Finished",
  stop_sequence: "Finished",
  user_stopped: "Stopped",
  max_length: "Reached the token limit",
  max_nfe: "Reached the pass limit",
  repetition: "Ended for repeating itself",
  outage: "Cut off by an outage",
};
const SILENCE_WORTH_SHOWING = 1000;

/** A turn's element, and what its buttons do. */
export class TurnView {
  element = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
  #turn;
  #chat;
  #reply;
  #shownId;
  #point = null;

  /** `chat` has the actions on the conversation, and tells the turn's place in it. */
  constructor(turn, chat) {
    [this.#turn, this.#chat] = [turn, chat];
    this.#part(".prompt").textContent = turn.prompt;
    this.#part(".images").append(...(turn.images ?? []).map(thumbnail));
    this.#part(".reasoning p").append(new Text());
    const on = (selector, action) => this.#part(selector).addEventListener("click", action);
    on(".retry", chat.retry);
    on(".continue", () => chat.goOn());
    on(".fork", () => chat.goOn(this.#point));
    on(".answer-now", chat.hurry);
    on(".make-room", chat.makeRoom);
    on(".edit", chat.edit);
    on(".answer", (event) => this.#pick(event));
    on(".copy", async ({ currentTarget: copy }) => {
      await navigator.clipboard.writeText(turn.text);
      copy.animate({ color: ["var(--accent)", "var(--accent)"], scale: [1.3, 1] }, 400);
    });
    this.draw();
  }

  draw() {
    const turn = this.#turn;
    const [state, label] = describe(turn);
    this.element.dataset.state = state;
    this.element.ariaBusy = !turn.ended;
    this.#drawReply(shown(turn));
    const problem = turn.setback ?? turn.error ?? (!turn.ended && turn.reconnecting);
    this.#part(".problem").textContent = problem || "";
    this.#part(".left-out").hidden = !turn.ended || this.#chat.isHistory();
    this.#part(".advice").hidden = !turn.contextFull;
    this.#part(".make-room").hidden = !turn.contextFull || !this.#chat.hasHistory();
    this.#part(".edit").hidden = Boolean(turn.text);
    this.#part(".answer-now").hidden = turn.ended || turn.hurried || !turn.reasoning || turn.text;
    const cut = !turn.contextFull && ENDINGS[turn.finishReason] !== ENDINGS.eos_token;
    this.#part(".continue").hidden = !this.#canGoOn || !cut;
    if (!this.#canGoOn && this.#point !== null) this.#choose(null);
    // A page that is served over plain HTTP has no clipboard.
    this.#part(".copy").hidden = !turn.text || !navigator.clipboard;
    this.#part(".state").textContent = label;
    this.#part(".figures").replaceChildren(...figures(turn));
  }

  get #canGoOn() {
    const turn = this.#turn;
    return Boolean(turn.ended && turn.model && written(turn) && this.#chat.isLatest());
  }

  /** A click on a word offers another try from there. The next click takes the offer back. */
  #pick(event) {
    if (!this.#canGoOn || event.target.closest("button")) return;
    if (this.#point !== null || !getSelection().isCollapsed) return this.#choose(null);
    const { reasoning, text } = this.#turn;
    const [thought, reply] = [this.#part(".reasoning p"), this.#part(".reply")];
    if (thought.contains(event.target)) this.#choose(pointAt(event, thought, reasoning));
    if (reply.contains(event.target)) this.#choose(pointAt(event, reply, text), reasoning.length);
  }

  #choose(point, offset = 0) {
    this.#point = point && offset + point.at;
    this.#part(".fork").hidden = !point;
    strikeOut(point, this.#part(".reply"));
  }

  #drawReply(turn) {
    if (!this.#reply || turn.id !== this.#shownId) {
      [this.#reply, this.#shownId] = [new ReplyText(this.#part(".reply")), turn.id];
    }
    this.#reply.show(turn.text, turn.draft);
    drawReasoning(this.#part(".reasoning"), turn);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

/** The turn's state, for the style sheet and for people. */
export function describe(turn) {
  if (turn.error) return ["failed", "Failed"];
  if (turn.ended) return ["done", ENDINGS[turn.finishReason] ?? "Ended"];
  if (turn.stopping) return ["waiting", "Stopping"];
  if (turn.reconnecting) return ["waiting", "Reconnecting"];
  if (turn.position) return ["waiting", `Number ${turn.position} in the queue`];
  if (!turn.tokens && !turn.draft) return ["waiting", "Starting"];
  if (Date.now() - turn.heardAt > SILENCE_WORTH_SHOWING) return ["waiting", "Waiting for the model"];
  return ["streaming", "Streaming"];
}

function drawReasoning(details, turn) {
  const [summary, body] = details.children;
  const thinking = !turn.ended && !turn.text;
  const label = thinking ? "Thinking" : "Reasoning";
  details.hidden = !turn.reasoning.trim();
  // Opened or closed only when the phase changes, so that the reader's own choice stays.
  if (summary.textContent !== label) [summary.textContent, details.open] = [label, thinking];
  setText(body.firstChild, turn.reasoning.trim());
}

function figures({ tokens, speed, firstTokenMs }) {
  return [
    [speed?.toFixed(speed < 10 ? 1 : 0), "tokens/s"],
    [tokens, tokens === 1 ? "token" : "tokens"],
    [firstTokenMs && duration(firstTokenMs), "to first token"],
  ]
    .filter(([value]) => value)
    .map(([value, unit]) => element("span", "", element("b", "", value), ` ${unit}`));
}

function duration(ms) {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
}
