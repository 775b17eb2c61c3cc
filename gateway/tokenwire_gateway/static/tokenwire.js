// Tokenwire's client for browsers and Node. tokenwire.d.ts describes what it exports.

const LOCAL_URL = "http://127.0.0.1:8000";
// By another name, since a bundler takes a URL relative to import.meta.url for a file to include.
const OWN_URL = import.meta.url;
const DEFAULT_URL = OWN_URL?.startsWith("http") ? new URL(".", OWN_URL) : LOCAL_URL;
const CLOSE_UNAUTHORIZED = 4401;
const FINAL_CLOSE_CODES = [1008, 1009];
const PASSING_ERRORS = ["unavailable", "overloaded", "rate_limited"];
const MAX_BACKOFF = 1000;
const STEADY = 5000;
const PAGE = 100;
const MAX_FRAME_BYTES = 32 * 2 ** 20;
// Leaving waits this long for its stop to be confirmed. With no viewer it is paused anyway.
const LEAVE_TIMEOUT = 5000;
const LONGEST_TIMER = 2 ** 31 - 1;

export class TokenwireError extends Error {
  name = "TokenwireError";

  constructor({ code, message, param, retry_after }) {
    super(message);
    Object.assign(this, { code, param: param ?? null, retryAfter: retry_after ?? null });
  }
}

const failure = (code, message) => new TokenwireError({ code, message });

/** A message's part for a picture, from a Blob or from its file's bytes. */
export async function imagePart(image) {
  if (!(image instanceof Blob || image instanceof ArrayBuffer || ArrayBuffer.isView(image))) {
    throw new TypeError("image: give a Blob or bytes");
  }
  const bytes = new Uint8Array(await new Blob([image]).arrayBuffer());
  let binary = "";
  // In slices, since a call takes only so many arguments.
  for (let at = 0; at < bytes.length; at += 8192) {
    binary += String.fromCharCode.apply(null, bytes.subarray(at, at + 8192));
  }
  const url = `data:${image.type || "application/octet-stream"};base64,${btoa(binary)}`;
  return { type: "image_url", image_url: { url } };
}

export class Client {
  #gateways;

  constructor(options = {}) {
    const { token, WebSocket = globalThis.WebSocket } = options;
    const { url = DEFAULT_URL, reconnectTimeout = 60_000, probeAfter = 10_000 } = options;
    const urls = [url].flat().map(baseUrl);
    if (!urls.length) throw new TypeError("url: give at least one gateway");
    if (!WebSocket) throw new TypeError("WebSocket: pass a class, or use --experimental-websocket");
    const credentials = sharedToken(token);
    this.#gateways = { urls, credentials, WebSocket, reconnectTimeout, probeAfter };
  }

  generate(request, options = {}) {
    return new Stream(this.#gateways, prepare(request), options);
  }

  attach(id, options = {}) {
    return new Stream(this.#gateways, { id, subject: options.subject }, options, { attaches: true });
  }

  async models({ signal } = {}) {
    const { data } = await this.#call("GET", "/v1/models", { signal });
    if (!data) throw failure("unavailable", "what answers /v1/models is no gateway");
    return data;
  }

  async start(request, { signal } = {}) {
    return (await this.#call("POST", "/v1/generations", { body: prepare(request), signal })).id;
  }

  async read(id, options) {
    return this.#call("GET", generationPath(id), options);
  }

  async generations({ limit = 20, ...options } = {}) {
    const found = [];
    for (let after; ; ) {
      const query = { ...options, after, limit: Math.min(limit - found.length, PAGE) };
      const page = await this.#call("GET", "/v1/generations", query);
      found.push(...page.data);
      if (!page.has_more || found.length >= limit) return found;
      after = page.next;
    }
  }

  async stop(id, options) {
    await this.#call("POST", `${generationPath(id)}/stop`, options);
  }

  async delete(id, options) {
    await this.#call("DELETE", generationPath(id), options);
  }

  async mintToken(claims, { signal } = {}) {
    return (await this.#call("POST", "/v1/tokens", { body: claims, signal })).token;
  }

  async #call(method, path, { body, signal, ...query } = {}) {
    const { credentials } = this.#gateways;
    const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value != null));
    const target = `${path}?${given}`.replace(/\?$/, "");
    const request = { method, body: body && toJson(body), signal };
    const token = await credentials.get();
    return this.#askInTurn(target, request, token).catch(async (error) => {
      if (error.code !== "unauthorized" || !credentials.renewable) throw error;
      return this.#askInTurn(target, request, await credentials.renew(token));
    });
  }

  async #askInTurn(target, request, token) {
    const { urls, probeAfter } = this.#gateways;
    const headers = new Headers(request.body && { "Content-Type": "application/json" });
    if (token) headers.set("Authorization", `Bearer ${token}`);
    const failures = [];
    for (const url of urls) {
      try {
        return await fetchJson(url, target, { ...request, headers }, 2 * probeAfter);
      } catch (error) {
        if (error.code !== "unavailable") throw error;
        failures.push(error);
      }
    }
    throw failures.find((error) => error.retryAfter) ?? failures[0];
  }
}

/** One generation: what has been received of it, and what to send to get the rest. */
class Stream {
  model = null;
  text = "";
  reasoning = "";
  toolCalls = [];
  tokenIds = [];
  draft = "";
  position = null;
  finishReason = null;
  usage = null;
  timings = null;

  #gateways;
  #name;
  #request;
  #connection;
  #onEvent;
  #signal;
  #abort = () => this.#leave(this.#signal.reason);
  #seq = -1;
  #crc = 0;
  #unread = [];
  #waiting = [];
  #asked = false;
  #stopping = false;
  #hurrying = false;
  #left = null;
  #ended = false;
  #error = null;

  constructor(gateways, { id, subject, ...request }, { signal, onEvent }, { attaches } = {}) {
    signal?.throwIfAborted();
    [this.id, this.#name, this.#gateways] = [id, { id, subject }, gateways];
    [this.#request, this.#onEvent, this.#signal] = [attaches ? null : request, onEvent, signal];
    signal?.addEventListener("abort", this.#abort);
    this.#connection = new Connection(gateways, {
      opening: () => this.#opening(),
      accepted: () => this.#seq >= 0,
      isNew: (frame) => frame.seq > this.#seq,
      receive: (frame) => this.#receive(frame),
      fail: (error) => this.#end(error),
    });
  }

  async *[Symbol.asyncIterator]() {
    try {
      while (true) {
        await this.#until(() => this.#unread.length || this.#error);
        if (!this.#unread.length) break;
        // A slow reader may be told to leave after the generation has ended.
        this.#signal?.throwIfAborted();
        if (this.#left) throw this.#left;
        yield this.#unread.shift();
      }
      if (this.#error) throw this.#error;
    } finally {
      if (!this.#left) await this.close();
    }
  }

  async finished() {
    await this.#until(() => this.#error);
    if (this.#error) throw this.#error;
    return this;
  }

  stop() {
    this.#sendStop();
    const stopped = this.#until(() => false).then(() => {
      if (!this.finishReason) throw this.#error;
    });
    stopped.catch(() => {}); // a button's handler doesn't wait, and readers get the same error
    return stopped;
  }

  endThinking() {
    this.#hurrying = true;
    this.#sendWishes();
  }

  continue({ after, ...changes } = {}, options = {}) {
    const { id, subject } = this.#name;
    const request = { ...this.#request, subject, ...changes, continue_from: { id, after } };
    if (!request.prompt && !request.messages) {
      throw new TypeError("request: an attached stream has none, so give it to continue()");
    }
    return new Stream(this.#gateways, prepare(request), options);
  }

  close() {
    return this.#leave(failure("closed", "the stream was closed"));
  }

  async #leave(reason) {
    this.#left ??= reason;
    if (this.#ended) return;
    this.#error ??= reason;
    this.#unread = [];
    this.#wake();
    const background = this.#request?.background;
    if (this.#request && !background && this.#asked) this.#sendStop();
    // A stop, or a request that is to run unwatched, must still reach the gateway.
    const delivered = () => !this.#stopping && (!background || this.#seq >= 0);
    if (!delivered()) {
      const timer = setTimeout(() => this.#end(), LEAVE_TIMEOUT);
      await this.#until(delivered);
      clearTimeout(timer);
    }
    this.#end();
  }

  #sendStop() {
    this.#stopping = true;
    this.#sendWishes();
  }

  #sendWishes() {
    // Until it is accepted, the id may be another request's.
    if (this.#seq >= 0) for (const command of this.#wishes()) this.#connection.send(command);
  }

  /** The commands that have no answer, and so are repeated on every socket. */
  #wishes() {
    if (this.#stopping) return [{ type: "stop", ...this.#name }];
    return this.#hurrying ? [{ type: "end_thinking", ...this.#name }] : [];
  }

  #opening() {
    const name = this.#name;
    this.#asked = true;
    // Repeating a generate is safe: the same id with the same request attaches.
    if (this.#seq < 0 && this.#request) return [{ ...this.#request, type: "generate", ...name }];
    return [{ type: "attach", ...name, after: this.#seq, crc: this.#crc }, ...this.#wishes()];
  }

  #receive(frame) {
    if (frame.seq <= this.#seq) return;
    this.#seq = frame.seq ?? this.#seq;
    if ("seq" in frame || frame.type === "draft") this.position = null;
    if (frame.type === "accepted") this.model = frame.model;
    if (frame.type === "accepted") this.#sendWishes();
    if (frame.type === "queued") this.position = frame.position;
    if (frame.type === "draft") this.draft = frame.text;
    if (frame.type === "token") this.#add(frame);
    if (frame.type === "done") this.#finish(frame);
    this.#wake();
    if (!this.#left) this.#onEvent?.(frame, this);
  }

  #add(token) {
    if (token.token_id !== null) this.tokenIds.push(token.token_id);
    this.draft = "";
    this.text += token.text;
    this.reasoning += token.reasoning ?? "";
    this.#crc = crc32(token.text, this.#crc);
    for (const { index, id, function: delta } of token.tool_calls ?? []) {
      this.toolCalls[index] ??= { id, type: "function", function: { ...delta, arguments: "" } };
      this.toolCalls[index].function.arguments += delta.arguments;
    }
    if (!this.#error) this.#unread.push(token);
  }

  #finish({ text, reasoning, tool_calls, finish_reason, usage, timings, error }) {
    if (text || reasoning || tool_calls) this.#add({ token_id: null, text, reasoning, tool_calls });
    Object.assign(this, { finishReason: finish_reason, usage, timings });
    this.#end(error && new TokenwireError(error));
  }

  #end(error) {
    this.#error ??= error;
    [this.#ended, this.draft, this.position] = [true, "", null];
    this.#connection.close();
    this.#signal?.removeEventListener("abort", this.#abort);
    this.#wake();
  }

  async #until(condition) {
    while (!this.#ended && !condition()) await new Promise((wake) => this.#waiting.push(wake));
  }

  #wake() {
    for (const wake of this.#waiting.splice(0)) wake();
  }
}

/** Keeps one stream's frames coming, over as many sockets as it takes. */
class Connection {
  #gateways;
  #stream;
  #socket = null;
  #token;
  #timers = {};
  #closed = false;
  #everOpened = false;
  #justRenewed = false;
  #oversized = false;
  #turn = 0;
  #failures = 0;
  #failingSince = 0;
  #answeredAt = null; // on this socket

  constructor(gateways, stream) {
    [this.#gateways, this.#stream] = [gateways, stream];
    this.#connect(gateways.credentials.get());
  }

  /** Dropped while there is no socket: the next one opens with all that matters. */
  send(command) {
    if (this.#socket?.readyState !== 1) return;
    const frame = JSON.stringify(command);
    this.#oversized = new TextEncoder().encode(frame).length > MAX_FRAME_BYTES;
    this.#socket.send(frame);
  }

  close() {
    this.#closed = true;
    this.#hangUp();
  }

  get #url() {
    const { urls } = this.#gateways;
    return urls[this.#turn % urls.length];
  }

  async #connect(token) {
    const { WebSocket } = this.#gateways;
    const url = `${this.#url.replace(/^http/, "ws")}/v1/ws`;
    let socket;
    try {
      this.#token = await token;
      if (this.#closed) return;
      socket = this.#socket = new WebSocket(url);
    } catch (error) {
      return this.#broken(error, this.#stream.accepted());
    }
    const on = (name, handle) =>
      socket.addEventListener(name, (event) => socket === this.#socket && handle(event));
    on("open", () => {
      this.#everOpened = true;
      if (this.#token) this.send({ type: "auth", token: this.#token });
      this.#ask();
    });
    on("message", ({ data }) => this.#receive(data));
    on("error", () => this.#lost({}));
    on("close", (event) => this.#lost(event));
    this.#expectFrames();
  }

  #ask() {
    for (const command of this.#stream.opening()) this.send(command);
  }

  /** A page can't send pings. Asking again is harmless, and a live gateway answers it. */
  #expectFrames(unsentBefore) {
    const { probeAfter } = this.#gateways;
    this.#after("silence", probeAfter, () => {
      // Images take long to send over a slow line, and no answer can come before that.
      const unsent = this.#socket.bufferedAmount;
      if (unsent && unsent !== unsentBefore) return this.#expectFrames(unsent);
      this.#ask();
      this.#after("silence", probeAfter, () => this.#lost({ reason: "it does not answer" }));
    });
  }

  #receive(data) {
    const frame = parseJson(data);
    if (!frame?.type) {
      const error = failure("unavailable", `what answers at ${this.#url} is no gateway`);
      return this.#broken(error, this.#stream.accepted());
    }
    this.#expectFrames();
    if (frame.type === "error") return this.#refused(new TokenwireError(frame));
    if (frame.type === "authenticated") return this.#authenticated(frame.expires_at);
    this.#answeredAt ??= performance.now();
    this.#justRenewed = false;
    if (this.#stream.isNew(frame)) this.#failures = 0;
    this.#stream.receive(frame);
  }

  #authenticated(expiresAt) {
    const { credentials } = this.#gateways;
    // A clock that is wrong or a renewal that fails costs only a reconnect, when the token ends.
    const left = expiresAt * 1000 - Date.now();
    if (!credentials.renewable || !(left > 0)) return;
    this.#after("renewal", Math.max(left * 0.75, 250), async () => {
      const token = await credentials.renew(this.#token).catch(() => null);
      if (token) this.send({ type: "auth", token: (this.#token = token) });
    });
  }

  #refused(error) {
    const accepted = this.#stream.accepted();
    if (error.code === "unauthorized") {
      const { credentials } = this.#gateways;
      if (!credentials.renewable || this.#justRenewed) return this.#broken(error, false);
      this.#justRenewed = true;
      this.#hangUp();
      this.#connect(credentials.renew(this.#token));
    } else if (error.code === "not_found" && accepted) {
      this.#broken(failure("stream_lost", "the server no longer has this generation"), false);
    } else {
      // A generation that was accepted is waited for; a new one is refused at once.
      this.#broken(error, accepted && PASSING_ERRORS.includes(error.code));
    }
  }

  #lost({ code, reason }) {
    const { urls } = this.#gateways;
    if (code === CLOSE_UNAUTHORIZED) {
      this.#refused(failure("unauthorized", reason || "the key is missing, wrong or expired"));
    } else if (this.#oversized && !this.#stream.accepted()) {
      // A browser that is still sending sees a reset in place of the close code.
      this.#broken(failure("too_large", `the request is over ${MAX_FRAME_BYTES} bytes`), false);
    } else if (FINAL_CLOSE_CODES.includes(code)) {
      this.#broken(failure("invalid_request", reason || `the gateway closed with ${code}`), false);
    } else {
      const message = `can't reach a gateway at ${this.#url}`;
      const error = failure("unavailable", reason ? `${message}: ${reason}` : message);
      this.#broken(error, this.#everOpened || this.#failures + 1 < urls.length);
    }
  }

  #broken(error, worthRetrying) {
    if (this.#closed) return;
    const { credentials, reconnectTimeout } = this.#gateways;
    this.#hangUp();
    // A gateway that answers and then fails, time after time, has not recovered.
    const lasted = performance.now() - (this.#answeredAt ?? Infinity);
    if (lasted > Math.min(STEADY, reconnectTimeout)) this.#failures = 0;
    this.#answeredAt = null;
    if (!this.#failures++) this.#failingSince = performance.now();
    const patient = performance.now() - this.#failingSince < reconnectTimeout;
    if (!worthRetrying || !patient) return this.#stream.fail(error);
    this.#turn++;
    const backoff = Math.min(MAX_BACKOFF, 20 * 2 ** this.#failures) * (0.5 + Math.random() / 2);
    this.#after("retry", backoff, () => this.#connect(credentials.get()));
    this.#stream.receive({ type: "reconnecting", error });
  }

  #hangUp() {
    const socket = this.#socket;
    this.#socket = null;
    Object.values(this.#timers).forEach(clearTimeout);
    socket?.close();
  }

  #after(name, delay, action) {
    clearTimeout(this.#timers[name]);
    this.#timers[name] = setTimeout(action, Math.min(delay, LONGEST_TIMER));
  }
}

/** The token that a client's streams share, so that it is minted once for them all. */
function sharedToken(source) {
  if (typeof source !== "function") return { renewable: false, get: async () => source };
  let token, minting;
  const mint = async () => (token = await source());
  const get = async () => token ?? (minting ??= mint().finally(() => (minting = null)));
  function renew(stale) {
    if (token === stale) token = null;
    return get();
  }
  return { renewable: true, get, renew };
}

/** One call to one gateway, which has `patience` milliseconds to answer it. */
async function fetchJson(url, target, request, patience) {
  const deadline = AbortSignal.timeout(Math.ceil(Math.min(patience, LONGEST_TIMER)));
  const signal = request.signal ? AbortSignal.any([request.signal, deadline]) : deadline;
  let response, body;
  try {
    response = await fetch(url + target, { ...request, signal });
    body = parseJson(await response.text());
  } catch (error) {
    request.signal?.throwIfAborted();
    const reason = deadline.aborted ? "it does not answer" : (error.cause ?? error).message;
    throw failure("unavailable", `can't reach a gateway at ${url}: ${reason}`);
  }
  if (response.ok && body) return body;
  const retry_after = Number(response.headers.get("retry-after")) || null;
  if (body?.error?.code) throw new TokenwireError({ ...body.error, retry_after });
  throw failure("unavailable", `${response.url} answered ${response.status}`);
}

/** A copy with an id, so that a retry sends the very same request and starts nothing new. */
function prepare(request) {
  if (typeof request !== "object") throw new TypeError("request: give {prompt} or {messages}");
  const copy = JSON.parse(toJson(request));
  return { ...copy, id: copy.id ?? randomId() };
}

function toJson(fields) {
  return JSON.stringify(fields, (name, value) => {
    // It would be sent as null, which counts as absent.
    if (Number.isNaN(value)) throw new TypeError(`${name}: is NaN`);
    return value;
  });
}

function parseJson(text) {
  try {
    return JSON.parse(text);
  } catch {
    return null; // the caller says who sent it
  }
}

function generationPath(id) {
  if (!id) throw new TypeError("id: must not be empty");
  return `/v1/generations/${encodeURIComponent(id)}`;
}

function baseUrl(given) {
  const text = String(given);
  const absolute = text.includes("://") || text.startsWith("/");
  const url = new URL(absolute ? text : `http://${text}`, globalThis.location?.href);
  if (!/^(http|ws)s?:$/.test(url.protocol)) throw new TypeError(`${text} is not like ${LOCAL_URL}`);
  const path = url.pathname.replace(/(\/v1(\/ws)?)?\/*$/, "");
  return `${url.protocol.replace("ws", "http")}//${url.host}${path}`;
}

function randomId() {
  // randomUUID is missing from pages that are served over plain HTTP.
  const bytes = crypto.getRandomValues(new Uint8Array(12));
  return Array.from(bytes, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

function crc32(text, previous) {
  let crc = ~previous;
  for (const byte of new TextEncoder().encode(text)) {
    crc ^= byte;
    for (let bit = 0; bit < 8; bit++) crc = (crc >>> 1) ^ (crc & 1 ? 0xedb88320 : 0);
  }
  return ~crc >>> 0;
}
