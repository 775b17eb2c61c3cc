// Turns a reply into elements: code, headings and bold. What the model wrote only becomes text nodes.

const MASK = "<|MASK|>";
const FENCE = /^\s*(`{3,})([^`]*)$/;
const INLINE = /(`[^`\n]+`|\*\*[^*\n]+\*\*)/;

export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...children);
  return node;
}

/** Shows `text`, and after it a diffusion model's `draft`. */
export function showReply(container, text, draft) {
  const blocks = split(text).map(build);
  if (draft) {
    if (!blocks.length) blocks.push(element("p"));
    const last = blocks.at(-1);
    (last.matches("pre") ? last.firstChild : last).append(buildDraft(draft));
  }
  // Blocks that have not changed stay, and so does a selection in them.
  blocks.forEach((block, index) => {
    const old = container.children[index];
    if (!old) container.append(block);
    else if (!old.isEqualNode(block)) old.replaceWith(block);
  });
  while (container.children.length > blocks.length) container.lastChild.remove();
}

function split(text) {
  const blocks = [];
  let open = null;
  for (const line of text.split("\n")) {
    const [, fence, language] = line.match(FENCE) ?? [];
    if (open?.fence) {
      if (fence?.length >= open.fence.length && !language.trim()) open = null;
      else open.lines.push(line);
    } else if (fence) {
      blocks.push((open = { fence, language: language.trim(), lines: [] }));
    } else if (/^#{1,6} +\S/.test(line)) {
      blocks.push({ heading: true, lines: [line.replace(/^#+ +/, "")] });
      open = null;
    } else if (!line.trim()) {
      open = null;
    } else {
      if (!open) blocks.push((open = { lines: [] }));
      open.lines.push(line);
    }
  }
  return blocks;
}

function build({ fence, language, heading, lines }) {
  const text = lines.join("\n");
  if (!fence) return element(heading ? "h3" : "p", "", ...text.split(INLINE).map(buildInline));
  const block = element("pre", "", element("code", "", text));
  if (language) block.dataset.language = language;
  return block;
}

function buildInline(piece, index) {
  if (index % 2 === 0) return piece;
  if (piece.startsWith("`")) return element("code", "", piece.slice(1, -1));
  return element("strong", "", piece.slice(2, -2));
}

function buildDraft(draft) {
  const pieces = draft.split(MASK).flatMap((piece) => [element("span", "mask"), piece]);
  return element("span", "draft", ...pieces.slice(1));
}
