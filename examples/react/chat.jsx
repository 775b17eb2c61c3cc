// A chat on the stock useChat, which talks to the gateway itself.

import { useChat } from "@ai-sdk/react";
import { DefaultChatTransport, lastAssistantMessageIsCompleteWithToolCalls } from "ai";
import { useEffect, useState } from "react";
import { createRoot } from "react-dom/client";
import { load, save } from "./storage.js";

const API = `${GATEWAY_URL}/v1/ui/chat`; // server.mjs fills in the address
const LOCAL_TIME = {
  name: "local_time",
  description: "The date and time now in a time zone, such as Europe/Oslo",
  parameters: { type: "object", properties: { zone: { type: "string" } }, required: ["zone"] },
};
const ENDINGS = { eos_token: "", stop_sequence: "", user_stopped: "Stopped" };

async function authorization() {
  const response = await fetch("/token", { method: "POST" });
  const { token, error } = await response.json();
  if (error) throw Object.assign(new Error(error.message), { statusCode: response.status });
  return { Authorization: `Bearer ${token}` };
}

// For the next request only: useChat would repeat a call's own `body` with each tool's result.
let once = {};

function body() {
  const tools = [{ type: "function", function: LOCAL_TIME }];
  const options = { tools, temperature: 0.5, truncation: "auto", ...once };
  once = {};
  return options;
}

const transport = new DefaultChatTransport({ api: API, headers: authorization, body });

async function hasExpired(generation) {
  const headers = await authorization();
  return (await fetch(`${GATEWAY_URL}/v1/generations/${generation}`, { headers })).status === 404;
}

// The conversation is the page's to keep. The gateway keeps the latest reply.
const saved = await load();

function Chat() {
  const [position, setPosition] = useState(null);
  const [notice, setNotice] = useState(null);
  const chat = useChat({
    ...saved,
    transport,
    resume: true,
    sendAutomaticallyWhen: lastAssistantMessageIsCompleteWithToolCalls,
    onData: ({ type, data }) => type === "data-queue" && setPosition(data.position),
    onFinish: () => setPosition(null),
    onToolCall({ toolCall: { toolName: tool, toolCallId, input } }) {
      try {
        const output = new Date().toLocaleString("en-GB", { timeZone: input.zone });
        chat.addToolOutput({ tool, toolCallId, output });
      } catch (error) {
        chat.addToolOutput({ tool, toolCallId, state: "output-error", errorText: error.message });
      }
    },
  });
  const { id, messages, status, error } = chat;
  const last = messages.at(-1);
  const busy = status === "submitted" || status === "streaming";
  const cut = last?.role === "assistant" && (error instanceof TypeError || error?.statusCode > 500);
  const unfinished = last?.role === "assistant" && ENDINGS[last.metadata?.finish_reason] !== "";

  useEffect(() => save({ id, messages }), [id, messages]);

  // useChat doesn't reconnect by itself while its tab is visible.
  useEffect(() => {
    const timer = cut && setTimeout(chat.resumeStream, 1000);
    return () => clearTimeout(timer);
  }, [cut, error]);

  function send(event) {
    event.preventDefault();
    setNotice(null);
    const { message, images } = event.target;
    chat.sendMessage({ text: message.value, files: images.files });
    event.target.reset();
  }

  // The request that made the last step is sent again, and the step comes back whole. If the
  // gateway no longer has its tokens, the model goes on from the message's text.
  async function goOn() {
    setNotice(null);
    const { generation } = last.metadata;
    const expired = await hasExpired(generation).catch(({ message }) => void setNotice(message));
    if (expired === undefined) return;
    const step = last.parts.findLastIndex(({ type }) => type === "step-start");
    const parts = expired ? last.parts : last.parts.slice(0, step);
    once = {
      continue_from: expired ? null : { id: generation },
      continue_final_message: ["text", "reasoning"].includes(parts.at(-1)?.type),
    };
    chat.setMessages([...messages.slice(0, -1), { ...last, parts }]);
    await chat.sendMessage();
    // A refusal brings no step, so the old one is put back.
    chat.setMessages((now) => (now.at(-1).metadata?.generation === generation ? messages : now));
  }

  // useChat's stop only hangs up, which pauses the reply. The route ends it for good.
  async function stop() {
    chat.stop();
    chat.clearError();
    const body = JSON.stringify({ messageId: last.id });
    try {
      const headers = await authorization();
      const answer = await fetch(`${API}/${id}/stop`, { method: "POST", headers, body });
      // A 404 means that there was no reply to stop.
      if (!answer.ok && answer.status !== 404) throw new Error((await answer.json()).error.message);
    } catch ({ message }) {
      setNotice(`The reply is only paused, and a reload carries it on: ${message}`);
    }
  }

  return (
    <>
      {messages.map((message) => (
        <Message key={message.id} {...message} live={busy && message === last} />
      ))}
      <p role="status">{status === "submitted" && position && `Number ${position} in the queue`}</p>
      {notice && <p role="alert">{notice}</p>}
      {error && <p role="alert">{cut ? "Reconnecting…" : error.message}</p>}
      {error && !cut && <button onClick={() => chat.regenerate()}>Try again</button>}
      {unfinished && !busy && !cut && <button onClick={goOn}>Continue</button>}
      <form onSubmit={send}>
        <input name="message" aria-label="Message" autoComplete="off" autoFocus required />
        <input name="images" aria-label="Images" type="file" accept="image/*" multiple />
        <button disabled={busy}>Send</button>
        <button type="button" disabled={!busy && !cut} onClick={stop}>Stop</button>
      </form>
    </>
  );
}

function Message({ role, parts, metadata, live }) {
  // Only a reply's last chunk sets finish_reason, so one that was cut has none.
  const ending = role === "assistant" && !live && (ENDINGS[metadata?.finish_reason] ?? "Unfinished");
  return (
    <article className={role}>
      {parts.map((part, index) => <Part key={index} {...part} />)}
      {ending && <small>{ending}</small>}
    </article>
  );
}

function Part({ type, text, url, filename, input, output, errorText }) {
  if (type === "text") return <p>{text}</p>;
  if (type === "file") return <img src={url} alt={filename} />;
  if (type === "reasoning") return <details><summary>Reasoning</summary>{text}</details>;
  if (type === "tool-local_time") return <code>Time in {input?.zone}: {output ?? errorText}</code>;
  return null;
}

createRoot(document.querySelector("main")).render(<Chat />);
