// A turn is a prompt and its reply, as plain data, so that it can be stored and taken up again.

const SPEED_WINDOW = 2000;

/** Whether later requests hold the turn. A chat template may refuse a prompt with no reply. */
export const isHistory = (turn) => Boolean(turn.text) && !turn.leftOut;

export function newTurn(prompt, earlier, model, { system, options }) {
  const request = { model: model.id, ...options };
  if (model.diffusion) request.drafts = true;
  // Of a model whose workers are all asleep, nothing but the name is known.
  if (model.chat_template) {
    const history = earlier
      .filter(isHistory)
      .flatMap((turn) => [message("user", turn.prompt), message("assistant", turn.text)]);
    const opening = system ? [message("system", system)] : [];
    request.messages = [...opening, ...history, message("user", prompt)];
  } else {
    request.prompt = prompt;
  }
  const reply = { text: "", reasoning: "", draft: "", tokens: 0, ended: false };
  return { prompt, request, context: model.max_model_len, ...reply };
}

const message = (role, content) => ({ role, content });

/** Starts the turn's generation, or goes back to it, and keeps the turn up to date. */
export function follow(client, turn, { changed, isLatest }) {
  const arrivals = [];
  const startedAt = turn.id ? null : Date.now();
  let replayedUpTo = -1;

  function onEvent(event, stream) {
    // The page doesn't wait for a stop to be confirmed. When it is, the turn takes the server's
    // ending, unless a later request already holds the turn as it stands.
    const confirms = event.type === "done" && !event.error && turn.id === stream.id && isLatest();
    if (turn.ended && !confirms) return;
    turn.reconnecting = event.type === "reconnecting" && event.error.message;
    turn.position = stream.position;
    if (event.type === "accepted") turn.request = turn.replaced = undefined;
    if (event.type === "attached") replayedUpTo = event.last_seq;
    if (event.type === "token" || event.type === "draft") turn.heardAt = Date.now();
    if (event.type === "token" && event.seq > replayedUpTo) {
      if (startedAt) turn.firstTokenMs ??= Date.now() - startedAt;
      turn.speed = recentSpeed(arrivals) ?? turn.speed;
    }
    // After a reload, what was on the page stays there while the replay catches up with it.
    if (stream.tokenIds.length >= turn.tokens) {
      const { text, reasoning, draft } = stream;
      Object.assign(turn, { text, reasoning, draft, tokens: stream.tokenIds.length });
    }
    if (event.type === "done") Object.assign(turn, summary(event, turn.context));
    changed();
  }

  // A page that was reloaded before the answer came sends the same id and request again.
  const stream = turn.request
    ? client.generate({ ...turn.request, id: turn.id }, { onEvent })
    : client.attach(turn.id, { onEvent });
  turn.id = stream.id;
  return stream;
}

/** Ends the turn. If it never got as far as being accepted, the one it replaced comes back. */
export function end(turn, error) {
  const { replaced } = turn;
  if (replaced) {
    for (const name of Object.keys(turn)) delete turn[name];
    Object.assign(turn, replaced, { setback: error && `Couldn't try again: ${error.message}` });
    return;
  }
  Object.assign(turn, { ended: true, draft: "", request: undefined, error: error?.message });
  if (!error) turn.finishReason ??= "user_stopped";
  if (error?.code === "context_length_exceeded") turn.contextFull = true;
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
