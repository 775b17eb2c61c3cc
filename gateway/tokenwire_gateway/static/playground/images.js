// The conversation's pictures. They are too large for the tab's storage, which holds only their ids.

import { element } from "./format.js";

// Nothing tells when a tab has gone for good, and its copies share its pictures. So they age out.
const KEPT_FOR = 7 * 24 * 3600 * 1000;
const SHOWN_SIZE = 480;
export const GONE = "[An image that this browser no longer has]";

const files = new Map();
const opening = () =>
  Object.assign(indexedDB.open("tokenwire"), {
    onupgradeneeded: ({ target }) => target.result.createObjectStore("images"),
  });
const database = outcome(opening);

function outcome(request) {
  return new Promise((resolve, reject) => {
    Object.assign(request(), {
      onsuccess: ({ target }) => resolve(target.result),
      onerror: ({ target }) => reject(target.error),
    });
  });
}

/** Storage can be full or forbidden, and then this gives nothing. */
async function inStore(request) {
  try {
    const store = (await database).transaction("images", "readwrite").objectStore("images");
    return await outcome(() => request(store));
  } catch (error) {
    console.warn("images won't outlive a reload", error);
  }
}

/** Gives whether it will outlive a reload. */
export async function keepImage(id, file) {
  files.set(id, file);
  return Boolean(await inStore((store) => store.put({ file, usedAt: Date.now() }, id)));
}

export async function readImage(id) {
  if (!files.has(id)) {
    const stored = await inStore((store) => store.get(id));
    if (stored) keepImage(id, stored.file);
  }
  return files.get(id);
}

export async function dropOldImages(inUse) {
  for (const id of (await inStore((store) => store.getAllKeys())) ?? []) {
    const stored = await inStore((store) => store.get(id));
    const old = stored?.usedAt < Date.now() - KEPT_FOR;
    if (old && !inUse.includes(id)) await inStore((store) => store.delete(id));
  }
}

/** A canvas, since the page's security policy lets an <img> show only the gateway's own files. */
export function thumbnail({ id, name }) {
  const canvas = Object.assign(element("canvas"), { role: "img", ariaLabel: name, height: 0 });
  readImage(id).then(async (file) => {
    if (!file) return canvas.replaceWith(element("span", "hint", GONE));
    const bitmap = await createImageBitmap(file);
    const scale = Math.min(1, SHOWN_SIZE / Math.max(bitmap.width, bitmap.height));
    canvas.width = Math.ceil(bitmap.width * scale);
    canvas.height = Math.ceil(bitmap.height * scale);
    canvas.getContext("2d").drawImage(bitmap, 0, 0, canvas.width, canvas.height);
    bitmap.close();
  });
  return canvas;
}
