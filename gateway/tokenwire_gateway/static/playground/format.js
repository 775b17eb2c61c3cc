// Turns a reply into elements. What the model wrote only becomes text nodes.

import { Markdown } from "./markdown.js";

const MASK = "<|MASK|>";

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Shows a growing text. What is settled is never touched again, so a selection in it stays. */
export class ReplyText {
  #container;
  #markdown = new Markdown();
  #length = 0;
  #draft = "";
  #unsettled = [];

  constructor(container) {
    this.#container = container;
    container.replaceChildren();
  }

  /** Shows `text`, which starts with the text before, and after it a diffusion model's `draft`. */
  show(text, draft) {
    if (text.length === this.#length && draft === this.#draft) return;
    const { settled, open } = this.#markdown.push(text.slice(this.#length));
    [this.#length, this.#draft] = [text.length, draft];
    for (const node of this.#unsettled) node.remove();
    for (const piece of settled) this.#add(piece);
    this.#unsettled = open.map((piece) => this.#add(piece));
    if (!draft) return;
    if (!this.#container.lastChild) this.#unsettled.push(this.#add({ block: "p" }));
    this.#unsettled.push(this.#end.appendChild(buildDraft(draft)));
  }

  get #end() {
    const block = this.#container.lastChild;
    return block.matches("pre") ? block.firstChild : block;
  }

  #add({ block, language, text, style }) {
    if (!block) return this.#end.appendChild(style ? element(style, "", text) : new Text(text));
    const node = block === "pre" ? element("pre", "", element("code")) : element(block);
    if (language) node.dataset.language = language;
    return this.#container.appendChild(node);
  }
}

function buildDraft(draft) {
  const pieces = draft.split(MASK).flatMap((piece) => [element("span", "mask"), piece]);
  return element("span", "draft", ...pieces.slice(1));
}
