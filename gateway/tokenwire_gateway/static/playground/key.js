// The key for a gateway that wants one.

import { thisTab } from "./storage.js";

const dialog = document.querySelector("#key-dialog");
const input = dialog.querySelector("input");
const changeButton = document.querySelector("#change-key");
let key = thisTab.read("key", "");
let asking = null;

export const currentKey = () => key;

/** Resolves when a key has been given. Several callers may be refused, and one answer does. */
export const needKey = () => (asking ??= insist().finally(() => (asking = null)));

/** Calls `changed` whenever the reader replaces a key that still works. */
export function onKeyChange(changed) {
  changeButton.addEventListener("click", async () => (await ask({ needed: false })) && changed());
}

async function insist() {
  while (!(await ask({ needed: true }))); // the page is of no use without one
}

async function ask({ needed }) {
  dialog.querySelector("h2").textContent = needed ? "This gateway needs a key" : "Change the key";
  dialog.querySelector("#key-refused").hidden = !needed || !key;
  dialog.querySelector("#keep-key").hidden = needed;
  input.value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((closed) => dialog.addEventListener("close", closed, { once: true }));
  if (dialog.returnValue !== "use") return false;
  key = input.value.trim();
  thisTab.write("key", key);
  changeButton.hidden = false;
  return true;
}

changeButton.hidden = !key;
