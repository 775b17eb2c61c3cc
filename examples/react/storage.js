// Keeps the conversation through a reload. Its images would overflow the tab's storage, so that
// holds only their keys. A product would keep both on its server.

import { generateId } from "ai";

const images = await caches.open("images");
const keys = new Map(); // by data URL

const filesIn = (messages) => messages.flatMap(({ parts }) => parts.filter((p) => p.type === "file"));

export async function load() {
  const chat = JSON.parse(sessionStorage.getItem("chat")) ?? { id: generateId(), messages: [] };
  for (const file of filesIn(chat.messages)) {
    const key = file.url;
    file.url = (await (await images.match(key))?.text()) ?? key;
    keys.set(file.url, key);
  }
  return chat;
}

export function save(chat) {
  for (const { url } of filesIn(chat.messages)) {
    if (keys.has(url)) continue;
    keys.set(url, `/images/${generateId()}`);
    images.put(keys.get(url), new Response(url));
  }
  const withKeys = (name, value) =>
    value?.type === "file" ? { ...value, url: keys.get(value.url) } : value;
  sessionStorage.setItem("chat", JSON.stringify(chat, withKeys));
}
