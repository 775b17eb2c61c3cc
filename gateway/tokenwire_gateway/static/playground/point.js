// Finds the word of a reply that the reader clicks, and strikes out the reply from there.

const WORDS = new Intl.Segmenter(undefined, { granularity: "word" });

/** Where the word starts in `source`, which `container` shows. Null if the click is on no text. */
export function pointAt({ clientX, clientY }, container, source) {
  const caret = document.caretPositionFromPoint?.(clientX, clientY);
  const nodes = document.createNodeIterator(container, NodeFilter.SHOW_TEXT);
  // The nodes hold the source in order, less its Markdown.
  for (let node, at = 0; (node = nodes.nextNode()); at += node.length) {
    at = source.indexOf(node.data, at);
    if (node !== caret?.offsetNode || !node.length) continue;
    const { index } = WORDS.segment(node.data).containing(Math.min(caret.offset, node.length - 1));
    return { node, index, at: at + index };
  }
  return null;
}

/** Strikes out from `point` to the end of `last`, or nothing. */
export function strikeOut(point, last) {
  if (!point) return CSS.highlights?.clear();
  const range = new Range();
  range.setEndAfter(last);
  range.setStart(point.node, point.index);
  CSS.highlights?.set("replaced", new Highlight(range));
}
