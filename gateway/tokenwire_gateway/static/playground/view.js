// Draws one turn: its prompt, its reply and the figures under it.

import { element, ReplyText } from "./format.js";
import { isHistory } from "./turn.js";

const ENDINGS = {
  eos_token: "Finished",
  stop_sequence: "Finished",
  user_stopped: "Stopped",
  max_length: "Reached the token limit",
  max_nfe: "Reached the pass limit",
  repetition: "Ended for repeating itself",
};
const SILENCE_WORTH_SHOWING = 1000;

/** A turn's element, and what its buttons do. */
export class TurnView {
  element = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
  #turn;
  #hasHistory;
  #reply;
  #shownId;

  constructor(turn, { retry, makeRoom, edit, hasHistory }) {
    [this.#turn, this.#hasHistory] = [turn, hasHistory];
    this.#part(".prompt").textContent = turn.prompt;
    this.#part(".retry").addEventListener("click", retry);
    this.#part(".make-room").addEventListener("click", makeRoom);
    this.#part(".edit").addEventListener("click", edit);
    const copy = this.#part(".copy");
    copy.addEventListener("click", async () => {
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
    this.#drawReply(turn.replaced ?? turn);
    const problem = turn.error ?? turn.setback ?? (!turn.ended && turn.reconnecting);
    this.#part(".problem").hidden = !problem;
    this.#part(".problem").textContent = problem || "";
    this.#part(".left-out").hidden = !turn.ended || isHistory(turn);
    this.#part(".advice").hidden = !turn.contextFull;
    this.#part(".make-room").hidden = !turn.contextFull || !this.#hasHistory();
    this.#part(".edit").hidden = Boolean(turn.text);
    // A page that is served over plain HTTP has no clipboard.
    this.#part(".copy").hidden = !turn.text || !navigator.clipboard;
    this.#part(".state").textContent = label;
    this.#part(".figures").replaceChildren(...figures(turn));
  }

  #drawReply(shown) {
    if (!this.#reply || shown.id !== this.#shownId) {
      [this.#reply, this.#shownId] = [new ReplyText(this.#part(".reply")), shown.id];
    }
    this.#reply.show(shown.text, shown.draft);
    drawReasoning(this.#part(".reasoning"), shown);
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

/** The turn's state, for the style sheet and for people. */
export function describe(turn) {
  if (turn.error) return ["failed", "Failed"];
  if (turn.ended) return ["done", ENDINGS[turn.finishReason] ?? turn.finishReason];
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
  if (body.textContent !== turn.reasoning.trim()) body.textContent = turn.reasoning.trim();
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
