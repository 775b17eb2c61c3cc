// Reads the Markdown that the playground styles (code, headings and bold) as it arrives.
// A piece is the start of a block, {block, language}, or text in the latest one, {text, style}.

// No pattern reads further than this, so a token costs the same however long the reply is.
const REACH = 1000;
const FENCE = /[ \t]{0,40}(`{3,40})([^`\n]{0,100})(?:\n|$)/uy;
const HEADING = /#{1,6} {1,8}(?=\S)/uy;
const BLANK = /[ \t\r]{0,100}(?:\n|$)/uy;
const CODE = /(?<!`)(`{1,2})(?!`)([^\n]{1,400}?)(?<!`)\1(?!`)/uy;
const PLAIN = /[^\n][^\n`*]{0,200}/uy;

// Stars are also powers, pointers, globs and **kwargs. They mean bold only around whole words.
const UNSPACED = String.raw`\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}，：；！？（）`;
const OPENS = String.raw`(?<![^\s(\["'“‘«—–|>${UNSPACED}])\*\*(?![\s,)/])`;
const CLOSES = String.raw`(?<![\s(\[{/])\*\*(?![^\s.,:;!?)\]"'”’»—–|<\-${UNSPACED}])`;
const NO_EXPONENT = String.raw`(?![\-.]\d)`;
const BOLD = new RegExp(String.raw`${OPENS}([^*\n]{1,400})${CLOSES}${NO_EXPONENT}`, "uy");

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
    const passed = Math.max(0, place.at - 2); // a pattern may look back at one character
    this.#text = text.slice(passed);
    place.at -= passed;
    return { settled, open };
  }
}

function read(text, place, end) {
  function take(pattern, acceptable = () => true) {
    pattern.lastIndex = place.at;
    const found = pattern.exec(text);
    if (!found || !acceptable(found)) return null;
    place.at += found[0].length;
    return found;
  }

  const pieces = [];
  while (place.at < end) {
    const piece = place.lineStart ? startLine(take, place) : continueLine(take, place);
    if (piece) pieces.push(piece);
  }
  return pieces;
}

function startLine(take, place) {
  if (place.fence) {
    const closes = ([, fence, rest]) => fence.length >= place.fence.length && !rest.trim();
    if (take(FENCE, closes)) return (place.block = place.fence = null);
    const { firstLine } = place;
    place.lineStart = place.firstLine = false;
    return firstLine ? null : { text: "\n" };
  }
  const fence = take(FENCE);
  if (fence) {
    Object.assign(place, { block: "pre", fence: fence[1], firstLine: true });
    return { block: "pre", language: fence[2].trim() };
  }
  if (take(BLANK)) return (place.block = null);
  place.lineStart = false;
  const block = take(HEADING) ? "h3" : "p";
  if (block === "p" && place.block === "p") return { text: "\n" };
  place.block = block;
  return { block };
}

function continueLine(take, place) {
  if (!place.fence) {
    const code = take(CODE);
    if (code) return { text: code[2], style: "code" };
    const bold = take(BOLD);
    if (bold) return { text: bold[1], style: "strong" };
  }
  const plain = take(PLAIN);
  if (plain) return { text: plain[0] };
  place.at += "\n".length;
  place.lineStart = true;
  return null;
}
