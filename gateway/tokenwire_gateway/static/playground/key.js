// The key for a gateway that wants one.

import { thisTab } from "./storage.js";

const dialog = document.querySelector("#key-dialog");
const input = dialog.querySelector("input");
let key = thisTab.read("key", "");

export const currentKey = () => key;

/** Resolves when a key has been given. The page is of no use without one, so it insists. */
export async function askForKey() {
  dialog.querySelector("#key-refused").hidden = !key;
  input.value = "";
  do {
    dialog.showModal();
    await new Promise((closed) => dialog.addEventListener("close", closed, { once: true }));
  } while (!input.validity.valid);
  key = input.value.trim();
  thisTab.write("key", key);
}
