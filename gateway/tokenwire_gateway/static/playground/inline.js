// Reads code spans and emphasis by CommonMark's rules, less the stars that programs and sums use.
// A span is a string, or {style, spans}.

const LONGEST = 800; // emphasis that is still open after this many characters stays as written
const CODE = /(?<!`)(`{1,8})(?!`)([^\n]{1,400}?)(?<!`)\1(?!`)/uy;
const ESCAPED = /\\([*`])/uy;
const PLAIN = /[^\n][^\n`*\\]{0,200}/uy;

const UNSPACED = String.raw`\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}`;
const WORD = String.raw`(?:(?![${UNSPACED}])[\p{L}\p{N}])`;
const RUN = String.raw`(?<!(?<!\\)\*)\*{1,8}(?!\*)`;
// CommonMark would also find emphasis in x**2 + y**2, in src/**/a/** and in f(**kw) is x**(2).
const OPENS = String.raw`(?<!${WORD}|[)\]])${RUN}(?![\s,)/]|$)`;
const AFTER_WORD = String.raw`(?<![\p{P}\p{S}])${RUN}(?![\-.]?\d|\()`;
const AFTER_PUNCTUATION = String.raw`(?<=[\p{P}\p{S}])${RUN}(?!${WORD})`;
const CLOSES = String.raw`(?<![\s(\[{/]|^)(?:${AFTER_WORD}|${AFTER_PUNCTUATION})`;
const [STARS, OPENER, CLOSER] = [RUN, OPENS, CLOSES].map((source) => new RegExp(source, "uy"));

/** Reads on in a line until no emphasis is open. Gives no spans at the line's end. */
export function readSpans({ peek, take, place }) {
  const [spans, openers, start] = [[], [], place.at];
  do {
    const stars = peek(STARS);
    if (stars) {
      addStars(spans, openers, { size: stars[0].length, opens: peek(OPENER), closes: peek(CLOSER) });
      take(STARS);
      continue;
    }
    const code = take(CODE)?.[2].replace(/^ (.*[^ ].*) $/s, "$1");
    const span = code ? { style: "code", spans: [code] } : (take(ESCAPED)?.[1] ?? take(PLAIN)?.[0]);
    if (!span) break;
    spans.push(span);
  } while (openers.length && place.at - start < LONGEST);
  return spans.filter(Boolean);
}

/** Closes what a run of stars can close. The rest of it is text, until a later run closes it. */
function addStars(spans, openers, run) {
  let left = run.size;
  while (left && run.closes) {
    const depth = openers.findLastIndex((opener) => canPair(opener, run));
    if (depth < 0) break;
    const { index } = openers[depth];
    const used = Math.min(2, left, spans[index].length);
    spans.push({ style: used === 2 ? "strong" : "em", spans: spans.splice(index + 1).filter(Boolean) });
    spans[index] = spans[index].slice(used);
    openers.length = spans[index] ? depth + 1 : depth;
    left -= used;
  }
  if (left && run.opens) openers.push({ ...run, index: spans.length });
  spans.push("*".repeat(left));
}

/** CommonMark's rule of three, for a run that could both open and close. */
function canPair(opener, closer) {
  const ambiguous = opener.closes || closer.opens;
  return !ambiguous || (opener.size + closer.size) % 3 > 0 || opener.size % 3 === 0;
}
