// Turns a reply into elements. What the model wrote only becomes text nodes.

import { Markdown } from "./markdown.js";

const MASK = "<|MASK|>";

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Makes a text node say `text`. A selection in it stays if the text only grew. */
export function setText(node, text) {
  if (text.startsWith(node.data)) node.appendData(text.slice(node.length));
  else node.data = text;
}

/** Shows a growing text. Nodes are kept wherever they still hold, and so is a selection in them. */
export class ReplyText {
  #container;
  #markdown = new Markdown();
  #length = 0;
  #draft = "";
  #draftNodes = [];
  #unsettled = []; // {piece, node}

  constructor(container) {
    this.#container = container;
    container.replaceChildren();
  }

  /** Shows `text`, which starts with the text before, and after it a diffusion model's `draft`. */
  show(text, draft) {
    if (text.length === this.#length && draft === this.#draft) return;
    const { settled, open } = this.#markdown.push(text.slice(this.#length));
    [this.#length, this.#draft] = [text.length, draft];
    for (const node of this.#draftNodes.splice(0)) node.remove();
    const [pieces, shown] = [[...settled, ...open], this.#unsettled];
    let kept = 0;
    while (kept < shown.length && update(shown[kept], pieces[kept])) kept++;
    for (const { node } of shown.splice(kept)) node.remove();
    for (const piece of pieces.slice(kept)) shown.push({ piece, node: this.#add(piece) });
    shown.splice(0, settled.length);
    if (!draft) return;
    if (!this.#container.lastChild) this.#draftNodes.push(this.#add({ block: "p" }));
    this.#draftNodes.push(this.#end.appendChild(buildDraft(draft)));
  }

  get #end() {
    const block = this.#container.lastChild;
    return block.matches("pre") ? block.firstChild : block;
  }

  #add(piece) {
    const { block, language } = piece;
    if (!block) return this.#end.appendChild(buildSpan(piece));
    const node = block === "pre" ? element("pre", "", element("code")) : element(block);
    if (language) node.dataset.language = language;
    return this.#container.appendChild(node);
  }
}

/** Whether a node that is shown could be made to stand for `piece`. */
function update(shown, piece) {
  const bothText = typeof piece === "string" && typeof shown.piece === "string";
  if (bothText) setText(shown.node, piece);
  return bothText || JSON.stringify(piece) === JSON.stringify(shown.piece);
}

function buildSpan(span) {
  return span.style ? element(span.style, "", ...span.spans.map(buildSpan)) : new Text(span);
}

function buildDraft(draft) {
  const pieces = draft.split(MASK).flatMap((piece) => [element("span", "mask"), piece]);
  return element("span", "draft", ...pieces.slice(1));
}
