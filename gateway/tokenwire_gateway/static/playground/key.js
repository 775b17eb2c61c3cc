// The key for a gateway that wants one.

import { Client } from "../tokenwire.js";
import { thisTab } from "./storage.js";

const REFUSED = "That key is wrong or has expired.";

const dialog = document.querySelector("#key-dialog");
const input = dialog.querySelector("input");
const problem = dialog.querySelector(".problem");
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

/** Resolves when the dialog closes, with whether a key was given that the gateway takes. */
async function ask({ needed }) {
  dialog.querySelector("h2").textContent = needed ? "This gateway needs a key" : "Change the key";
  dialog.querySelector("#keep-key").hidden = needed;
  problem.textContent = needed && key ? REFUSED : "";
  input.value = dialog.returnValue = "";
  dialog.showModal();
  await new Promise((closed) => dialog.addEventListener("close", closed, { once: true }));
  return dialog.returnValue === "use";
}

// A key is tried before it takes the place of the one in use.
dialog.addEventListener("submit", async (event) => {
  if (event.submitter?.id === "keep-key") return;
  event.preventDefault();
  const token = input.value.trim();
  try {
    await new Client({ token }).models();
  } catch (error) {
    problem.textContent = error.code === "unauthorized" ? REFUSED : error.message;
    return input.select();
  }
  if (!dialog.open) return; // cancelled meanwhile
  thisTab.write("key", (key = token));
  changeButton.hidden = false;
  dialog.close("use");
});

changeButton.hidden = !key;
