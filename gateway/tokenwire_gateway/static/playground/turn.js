// A turn is a prompt and its reply, as plain data, so that it can be stored and taken up again.
// A point in a reply counts the characters of its reasoning, and then those of its text.

const SPEED_WINDOW = 2000;
const NOTHING = { text: "", reasoning: "" };
const EXPIRED = ["not_found", "stream_lost"];
const TOO_LONG = ["context_length_exceeded", "too_large"];

export const written = (turn) => turn.reasoning + turn.text;

/** `setup` is the model, the system prompt, the options, and the `first` turn of the history. */
export function newTurn({ prompt, images }, setup) {
  const reply = { ...NOTHING, draft: "", tokens: 0, ends: [], kept: NOTHING };
  return { prompt, images, ...setup, ...reply, unaccepted: true, ended: false };
}

/** A turn that takes over the reply of `old`: all of it, or with a new seed what is before `point`. */
export function turnFrom(old, options, point) {
  const { model, system, first, begun, reasoning, text } = old;
  const seed = point === undefined ? undefined : crypto.getRandomValues(new Uint32Array(1))[0];
  const turn = newTurn(old, { model, system, first, options: { ...options, seed } });
  const ends = old.ends.slice(0, old.tokens).filter((end) => end <= (point ?? Infinity));
  const inText = written(begun ?? NOTHING).length; // what `old` itself had as text, not as tokens
  const cut = point === undefined ? Infinity : (ends.at(-1) ?? Math.min(point, inText));
  const textCut = Math.max(0, cut - reasoning.length);
  turn.kept = { reasoning: reasoning.slice(0, cut), text: text.slice(0, textCut) };
  if (!ends.length) return fromText(turn);
  // Tokens follow `accepted` and `started`, which are seq 0 and 1.
  return { ...turn, begun, origin: { id: old.id, after: ends.length + 1 } };
}

/** Where the server can't take over tokens, the model goes on from their text. */
export function fromText(turn) {
  const begun = written(turn.kept) ? turn.kept : undefined;
  turn.id = turn.origin = turn.finishReason = undefined;
  return Object.assign(turn, { begun, unaccepted: true });
}

/** What the page shows. An earlier reply stays there until the new one has caught up with it. */
export function shown(turn) {
  const behind = written(turn).length <= written(turn.kept ?? NOTHING).length && !turn.draft;
  return turn.replaced && behind ? turn.replaced : turn;
}

/** Starts the turn's generation, or without a `request` goes back to it, and keeps it up to date. */
export function follow(client, turn, request, { changed, isLatest }) {
  const [arrivals, ends] = [[], []];
  const startedAt = turn.id ? null : Date.now();
  const begun = turn.begun ?? NOTHING;
  let replayedUpTo = turn.origin?.after ?? -1;

  function onEvent(event, stream) {
    // The page doesn't wait for a stop to be confirmed. When it is, the turn takes the server's
    // ending, unless a later request already holds the turn as it stands.
    const confirms = event.type === "done" && !event.error && turn.id === stream.id && isLatest();
    const reply = { text: begun.text + stream.text, reasoning: begun.reasoning + stream.reasoning };
    if (event.type === "token") ends.push(reply.reasoning.length + reply.text.length);
    if (turn.ended && !confirms) return;
    turn.reconnecting = event.type === "reconnecting" && event.error.message;
    turn.position = stream.position;
    if (event.type === "accepted") turn.unaccepted = false;
    if (event.type === "attached") replayedUpTo = event.last_seq;
    if (event.type === "token" || event.type === "draft") turn.heardAt = Date.now();
    if (event.type === "token" && event.seq > replayedUpTo) {
      if (startedAt) turn.firstTokenMs ??= Date.now() - startedAt;
      turn.speed = recentSpeed(arrivals) ?? turn.speed;
    }
    // After a reload, what was on the page stays there while the replay catches up with it.
    if (ends.length >= turn.tokens) {
      Object.assign(turn, reply, { draft: stream.draft, tokens: ends.length, ends });
    }
    if (event.type === "done") Object.assign(turn, summary(event, turn.model?.max_model_len));
    changed();
  }

  // A page that was reloaded before the answer came sends the same id and request again.
  const stream = request ? client.generate(request, { onEvent }) : client.attach(turn.id, { onEvent });
  turn.id = stream.id;
  return stream;
}

/** Ends the turn. The one that it replaced comes back if this one has nothing better to show. */
export function end(turn, error) {
  const { replaced } = turn;
  const problem = error && inPlainWords(error, turn.id);
  const outage = error?.code === "unavailable";
  if (replaced && written(replaced) && isWorse(turn, replaced, error)) {
    for (const name of Object.keys(turn)) delete turn[name];
    Object.assign(turn, replaced, { setback: error && `Couldn't try again: ${problem}`, outage });
    return;
  }
  Object.assign(turn, { ended: true, draft: "", replaced: undefined, error: problem, outage });
  if (!error) turn.finishReason ??= "user_stopped";
  if (TOO_LONG.includes(error?.code)) turn.contextFull = true;
}

function isWorse(turn, replaced, error) {
  const stopped = (turn.finishReason ?? "user_stopped") === "user_stopped";
  if (!error) return stopped && shown(turn) === replaced;
  const [now, before] = [written(turn), written(replaced)];
  return now === before || !now.startsWith(before);
}

/** Takes down a complaint about an outage that is over. */
export function outageEnded(turn) {
  if (!turn.outage) return;
  if (!turn.setback) Object.assign(turn, { error: undefined, finishReason: "outage" });
  turn.setback = turn.outage = undefined;
}

function inPlainWords({ code, message }, id) {
  if (EXPIRED.includes(code)) return "The server no longer has this reply.";
  return message.replaceAll(id, "this reply");
}

function recentSpeed(arrivals) {
  const now = performance.now();
  arrivals.push(now);
  // One arrival from before the window stays, since a diffusion model's come in bursts.
  while (arrivals[1] < now - SPEED_WINDOW) arrivals.shift();
  const span = now - arrivals[0];
  return span > 100 ? (1000 * (arrivals.length - 1)) / span : null;
}

function summary({ finish_reason, usage, timings }, context) {
  const seconds = (timings.total_ms - timings.queue_ms) / 1000;
  const speed = usage.completion_tokens && seconds > 0 ? usage.completion_tokens / seconds : null;
  const used = usage.prompt_tokens + usage.completion_tokens;
  const contextFull = finish_reason === "max_length" && used >= (context || Infinity);
  return { finishReason: finish_reason, firstTokenMs: timings.first_token_ms, speed, contextFull };
}
