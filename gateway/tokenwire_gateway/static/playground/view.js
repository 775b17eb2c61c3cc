// Draws one turn: its prompt, its reply and the figures under it.

import { element, showReply } from "./format.js";

const ENDINGS = {
  eos_token: "Finished",
  stop_sequence: "Finished",
  user_stopped: "Stopped",
  max_length: "Reached the token limit",
  max_nfe: "Reached the pass limit",
  repetition: "Ended for repeating itself",
};
const SILENCE_WORTH_SHOWING = 1000;

export function createView(turn, retry) {
  const view = document.querySelector("#turn").content.firstElementChild.cloneNode(true);
  view.querySelector(".prompt").textContent = turn.prompt;
  view.querySelector(".retry").addEventListener("click", retry);
  const copy = view.querySelector(".copy");
  copy.addEventListener("click", async () => {
    await navigator.clipboard.writeText(turn.text);
    copy.animate({ color: ["var(--accent)", "var(--accent)"], scale: [1.3, 1] }, 400);
  });
  return view;
}

export function draw(view, turn) {
  const part = (selector) => view.querySelector(selector);
  const [state, label] = describe(turn);
  view.dataset.state = state;
  view.ariaBusy = !turn.ended;
  showReply(part(".reply"), turn.text, turn.draft);
  drawReasoning(part(".reasoning"), turn);
  part(".problem").hidden = !turn.error;
  part(".problem").textContent = turn.error ?? "";
  // A page that is served over plain HTTP has no clipboard.
  part(".copy").hidden = !turn.text || !navigator.clipboard;
  part(".state").textContent = label;
  part(".figures").replaceChildren(...figures(turn));
}

/** The turn's state, for the style sheet and for people. */
export function describe(turn) {
  if (turn.error) return ["failed", "Failed"];
  if (turn.ended) return ["done", ENDINGS[turn.finishReason] ?? turn.finishReason];
  if (turn.reconnecting) return ["waiting", "Reconnecting"];
  if (turn.stopping) return ["waiting", "Stopping"];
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
