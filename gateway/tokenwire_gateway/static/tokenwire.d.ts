// Types for tokenwire.js. What goes over the wire keeps the protocol's names.

export interface ClientOptions {
  /** One gateway, or several to try in turn. By default, the one that served this module. */
  url?: string | URL | readonly (string | URL)[];
  /** A key or a token. A function is called again before its token expires, and if it is refused. */
  token?: string | (() => string | Promise<string>);
  /** Milliseconds to keep reconnecting for. 60 000 by default. */
  reconnectTimeout?: number;
  /** Milliseconds of silence before a socket is probed, and again before it is replaced. 10 000. */
  probeAfter?: number;
  /** For runtimes that have none of their own: the `ws` package's class, for example. */
  WebSocket?: new (url: string) => unknown;
}

export interface StreamOptions {
  /** Aborting is like `close()`, but readers throw the signal's reason. */
  signal?: AbortSignal;
  /** Called after the stream takes in each event, until `close()`. Ignore types you don't know. */
  onEvent?: (event: StreamEvent, stream: Stream) => void;
}

export interface CallOptions {
  signal?: AbortSignal;
  /** With a key: the end user to act as. */
  subject?: string;
}

/** A message's part for a PNG, JPEG, WebP or GIF. */
export function imagePart(image: Blob | ArrayBuffer | ArrayBufferView): Promise<ImagePart>;

export class Client {
  constructor(options?: ClientOptions);
  /** Starts a generation at once. */
  generate(request: GenerateRequest, options?: StreamOptions): Stream;
  /** Watches a generation from its first token. */
  attach(id: string, options?: StreamOptions & CallOptions): Stream;
  /** What live workers serve. */
  models(options?: { signal?: AbortSignal }): Promise<Model[]>;
  /** Starts a generation for someone else to watch, and gives its id. */
  start(request: GenerateRequest, options?: { signal?: AbortSignal }): Promise<string>;
  /** A generation as it stands. Reading it is not watching it. */
  read(id: string, options?: CallOptions): Promise<Generation>;
  /** The newest `limit` generations, 20 by default. */
  generations(
    options?: CallOptions & { chat?: string; state?: Generation["state"]; limit?: number },
  ): Promise<Generation[]>;
  /** Stops a generation for good, without watching it. */
  stop(id: string, options?: CallOptions): Promise<void>;
  /** Stops a generation, and erases its prompt and its reply. */
  delete(id: string, options?: CallOptions): Promise<void>;
  /** A token for one end user. It takes a key, so it is for a back end. */
  mintToken(claims: Claims, options?: { signal?: AbortSignal }): Promise<string>;
}

export interface Claims {
  subject: string;
  /** In seconds. 900 by default. */
  expires_in?: number;
  models?: readonly string[];
  /** A ceiling, and the default. */
  max_tokens?: number;
  max_priority?: GenerateOptions["priority"];
  /** A system prompt that the holder can read, but not replace. */
  system?: string;
  /** Allows only watching and stopping this generation. */
  generation?: string;
}

export interface Generation {
  id: string;
  model: string;
  state: "queued" | "running" | "paused" | "done";
  worker: string | null;
  chat: string | null;
  metadata: Record<string, unknown> | null;
  text: string;
  reasoning: string;
  tool_calls: ToolCall[];
  usage: Usage;
  timings: { [Name in keyof Timings]: number | null };
  finish_reason: FinishReason | null;
  error: { code: string; message: string } | null;
}

/** One generation, as received so far. Leaving a `for await` early closes it. */
export interface Stream extends AsyncIterable<Token> {
  readonly id: string;
  readonly model: string | null;
  readonly text: string;
  readonly reasoning: string;
  readonly toolCalls: readonly ToolCall[];
  readonly tokenIds: readonly number[];
  /** A diffusion model's guess at what follows `text`. A masked position reads `<|MASK|>`. */
  readonly draft: string;
  /** Its place in the queue, from 1, while it waits. */
  readonly position: number | null;
  readonly finishReason: FinishReason | null;
  readonly usage: Usage | null;
  readonly timings: Timings | null;
  /** Waits for the end. Rejects if the generation failed. */
  finished(): Promise<this>;
  /**
   * Stops the generation for good and waits for its end. Unread tokens can still be read.
   * Rejects if the stream fails before that end, but is safe to call without waiting.
   */
  stop(): Promise<void>;
  /** Has the model end its thinking and answer. A reply that isn't thinking is unchanged. */
  endThinking(): void;
  /**
   * Starts a generation that begins with this one's tokens, or with those up to the seq `after`.
   * `changes` go over this one's request: another `seed` makes a fork. A stream from `attach`
   * has no request, so give it all.
   */
  continue(changes?: Partial<GenerateRequest> & { after?: number }, options?: StreamOptions): Stream;
  /**
   * Stops watching, and drops unread tokens: readers throw the code `closed`.
   * A stream from `generate` also stops its generation, unless that is a `background` one.
   */
  close(): Promise<void>;
}

/** A refused command or a failed generation. */
export class TokenwireError extends Error {
  constructor(fields: { code: string; message: string; param?: string; retry_after?: number });
  /** One of the protocol's error codes, or `closed`. */
  readonly code: string;
  readonly param: string | null;
  /** In seconds. */
  readonly retryAfter: number | null;
}

export type GenerateRequest = GenerateOptions &
  (
    | { prompt: string | readonly number[]; messages?: never }
    | { messages: readonly Message[]; prompt?: never }
  );

export interface GenerateOptions {
  id?: string;
  model?: string;
  max_tokens?: number;
  temperature?: number;
  top_p?: number;
  top_k?: number;
  min_p?: number;
  repetition_penalty?: number;
  presence_penalty?: number;
  frequency_penalty?: number;
  logit_bias?: Record<number, number>;
  seed?: number;
  stop?: string | readonly string[];
  ignore_eos?: boolean;
  logprobs?: boolean;
  top_logprobs?: number;
  echo?: boolean;
  json_schema?: object;
  regex?: string;
  grammar?: string;
  tools?: readonly Tool[];
  tool_choice?: "auto" | "none" | "required" | Tool;
  parallel_tool_calls?: boolean;
  chat_template_kwargs?: Record<string, boolean | number | string>;
  continue_final_message?: boolean;
  /** An earlier reply to the same request, and the last seq to take over from it. */
  continue_from?: { id: string; after?: number };
  reasoning_effort?: string;
  /** The most tokens of thinking. */
  thinking_budget?: number;
  /** "auto" drops the oldest turns that don't fit the context. */
  truncation?: "auto" | "disabled";
  /** A conversation's id, to list its generations by. */
  chat?: string;
  metadata?: Record<string, unknown>;
  prompt_cache_key?: string;
  /** With a key: the end user to act as. */
  subject?: string;
  background?: boolean;
  priority?: "high" | "normal" | "low";
  /** In seconds. */
  timeout?: number;
  drafts?: boolean;
  max_nfe?: number;
  max_repetition_run?: number;
}

export interface Message {
  role: "system" | "developer" | "user" | "assistant" | "tool";
  content?: string | readonly ({ type: "text"; text: string } | ImagePart)[] | null;
  name?: string;
  reasoning_content?: string;
  tool_calls?: readonly ToolCall[];
  tool_call_id?: string;
}

export interface ImagePart {
  type: "image_url";
  /** A data URL. The gateway fetches nothing. */
  image_url: { url: string };
}

export interface Tool {
  type: "function";
  function: { name: string; description?: string; parameters?: object; strict?: boolean };
}

export interface ToolCall {
  id: string;
  type: "function";
  function: { name: string; arguments: string };
}

export interface Model {
  id: string;
  /** 0 while the model is scaled to zero. */
  max_model_len: number;
  chat_template: boolean;
  diffusion: boolean;
  /** Null while the model is scaled to zero, since only a worker can tell. */
  kind: "generate" | "embed" | "rerank" | null;
  input_modalities: ("text" | "image")[];
}

/** What one event adds to the reply. */
export interface Delta {
  text: string;
  reasoning?: string;
  tool_calls?: { index: number; id?: string; function: { name?: string; arguments: string } }[];
}

/** One sampled token. What was held back to the very end comes last, with a null `token_id`. */
export interface Token extends Delta, Partial<Omit<Score, "token_id">> {
  token_id: number | null;
  /** A diffusion model's forward passes so far. */
  nfe?: number;
}

export interface Score {
  token_id: number;
  bytes: number[];
  logprob: number | null;
  special?: boolean;
  top_logprobs?: Score[];
}

export interface Usage {
  prompt_tokens: number;
  cached_tokens: number;
  completion_tokens: number;
}

export interface Timings {
  queue_ms?: number;
  first_token_ms?: number;
  total_ms?: number;
}

export type FinishReason =
  | "eos_token"
  | "stop_sequence"
  | "user_stopped"
  | "max_length"
  | "max_nfe"
  | "repetition"
  | "constraint_violation"
  | "error"
  | (string & {});

export interface Done extends Delta {
  type: "done";
  seq: number;
  finish_reason: FinishReason;
  /** The stop string that matched. */
  stop_sequence?: string;
  usage: Usage;
  timings: Timings;
  /** A diffusion model's forward passes. */
  nfe?: number;
  error?: { code: string; message: string };
}

/** The protocol's events, and the client's own `reconnecting`. */
export type StreamEvent =
  | { type: "accepted"; seq: 0; model: string }
  | { type: "attached"; state: Generation["state"]; last_seq: number }
  | { type: "queued"; position: number }
  | { type: "started"; seq: 1; prompt_tokens: number; prompt?: string; system_fingerprint?: string }
  | { type: "prompt_scores"; seq: number; offset?: number; more?: boolean; scores: Score[] }
  | ({ type: "token"; seq: number; token_id: number } & Token)
  | { type: "draft"; text: string; token_ids: number[]; token_offset: number; nfe: number }
  | Done
  | { type: "reconnecting"; error: Error };
