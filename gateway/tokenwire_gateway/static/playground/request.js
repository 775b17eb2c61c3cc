// Makes a turn's request. It is the same each time, as a reload and `continue_from` need it to be.

import { imagePart } from "../tokenwire.js";
import { GONE, readImage } from "./images.js";

/** The turns that a request holds. A chat template may refuse a prompt with no reply. */
export const historyOf = (turns, first) => turns.slice(first).filter((turn) => turn.text);

/** Where the history starts. Turns are left out only by one that is answered, or may yet be. */
export const firstKept = (turns) => turns.findLast((turn) => turn.text || !turn.ended)?.first ?? 0;

export async function requestFor(turn, earlier) {
  const { id, model, system, options, begun, origin } = turn;
  const request = { id, model: model.id, ...options, continue_from: origin };
  if (model.diffusion) request.drafts = true;
  // Of a model whose workers are all asleep, nothing but the name is known.
  if (!model.chat_template) {
    return { ...request, prompt: turn.prompt + (begun ? begun.reasoning + begun.text : "") };
  }
  const messages = system ? [{ role: "system", content: system }] : [];
  for (const old of historyOf(earlier, turn.first)) {
    messages.push(await question(old), { role: "assistant", content: old.text });
  }
  messages.push(await question(turn));
  if (!begun) return { ...request, messages };
  const reasoning_content = begun.reasoning || undefined;
  messages.push({ role: "assistant", content: begun.text, reasoning_content });
  return { ...request, messages, continue_final_message: true };
}

async function question({ prompt, images = [] }) {
  if (!images.length) return { role: "user", content: prompt };
  const files = await Promise.all(images.map(({ id }) => readImage(id)));
  const parts = files.map((file) => (file ? imagePart(file) : { type: "text", text: GONE }));
  return { role: "user", content: [...(await Promise.all(parts)), { type: "text", text: prompt }] };
}
