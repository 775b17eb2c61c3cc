// Reads the Markdown that the playground styles (code, headings and emphasis) as it arrives.
// A piece is the start of a block, {block, language}, or a span in the latest one.

import { readSpans } from "./inline.js";

// Nothing is read further ahead than this, so a token costs the same however long the reply is.
const REACH = 1300;
const BULLETS = /(?:(?:[-+*]|\d{1,9}[.)]) {1,4}){0,4}/.source;
const MARKS = /`{3,40}(?![^\n]{0,100}`)|~{3,40}/.source;
const FENCE = new RegExp(`([ \t]{0,40})(${BULLETS})(${MARKS})([^\n]{0,100})(?:\n|$)`, "uy");
const HEADING = /#{1,6} {1,8}(?=\S)/uy;
const BLANK = /[ \t\r]{0,100}(?:\n|$)/uy;
const INDENT = /[ \t]{0,100}/uy;
const CODE_LINE = /[^\n]{1,200}/uy;

/** Gives the same pieces however the text is cut up. */
export class Markdown {
  #text = "";
  #place = { at: 0, lineStart: true, block: null, fence: null, firstLine: true };

  /** The pieces that `more` settles, and those that the rest makes if nothing follows. */
  push(more) {
    const text = this.#text + more;
    const place = this.#place;
    const settled = read(text, place, Math.max(text.lastIndexOf("\n") + 1, text.length - REACH));
    const open = read(text, { ...place }, text.length);
    const passed = Math.max(0, place.at - 4); // a pattern may look back at two characters
    this.#text = text.slice(passed);
    place.at -= passed;
    return { settled, open };
  }
}

function read(text, place, end) {
  function peek(pattern) {
    pattern.lastIndex = place.at;
    return pattern.exec(text);
  }
  function take(pattern, acceptable = () => true) {
    const found = peek(pattern);
    if (!found || !acceptable(found)) return null;
    place.at += found[0].length;
    return found;
  }

  const pieces = [];
  while (place.at < end) {
    const step = place.lineStart ? (place.fence ? startCodeLine : startLine) : continueLine;
    pieces.push(...step({ peek, take, place }));
  }
  return pieces;
}

function startLine({ take, place }) {
  const fence = take(FENCE);
  if (fence) {
    const [, spaces, bullets, marks, language] = fence;
    const item = bullets ? startBlock(place, "p").concat(spaces + bullets.trimEnd()) : [];
    place.fence = { marks, indent: (spaces + bullets).length, inItem: Boolean(bullets) };
    Object.assign(place, { block: null, firstLine: true });
    return [...item, { block: "pre", language: language.trim() }];
  }
  if (take(BLANK)) {
    place.block = null;
    return [];
  }
  place.lineStart = false;
  return startBlock(place, take(HEADING) ? "h3" : "p");
}

function startBlock(place, block) {
  if (block === "p" && place.block === "p") return ["\n"];
  place.block = block;
  return [{ block }];
}

function startCodeLine({ peek, take, place }) {
  const { fence, firstLine } = place;
  const indent = peek(INDENT)[0].length;
  const leavesItem = fence.inItem && indent < fence.indent && !peek(BLANK);
  const closes = ([, , bullets, marks, rest]) =>
    marks.startsWith(fence.marks) && indent < fence.indent + 4 && !bullets && !rest.trim();
  if (leavesItem || take(FENCE, closes)) {
    place.fence = null;
    return [];
  }
  place.at += Math.min(indent, fence.indent);
  place.lineStart = place.firstLine = false;
  return firstLine ? [] : ["\n"];
}

function continueLine(reader) {
  const { take, place } = reader;
  const spans = place.fence ? [...(take(CODE_LINE) ?? [])] : readSpans(reader);
  if (!spans.length) [place.at, place.lineStart] = [place.at + "\n".length, true];
  return spans;
}
