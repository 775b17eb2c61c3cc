// The model picker, which follows what the pool serves.

import { Client } from "../tokenwire.js";
import { currentKey, needKey, onKeyChange } from "./key.js";
import { allTabs } from "./storage.js";

const POLL_INTERVAL = { empty: 1000, serving: 10_000 };

const picker = document.querySelector("#model");
let models = [];
let pollNow;
let wanted = allTabs.read("model"); // outlives a restart of its worker

export const chosenModel = () => models.find((model) => model.id === picker.value);

export const readsImages = () => Boolean(chosenModel()?.input_modalities?.includes("image"));

/** Makes the model in use the one to go back to, should the list change. */
export function keepChoice() {
  wanted = picker.value;
}

/** Asks the gateway again at once, as after a request that found it down. */
export const refreshModels = () => pollNow?.();

/** Keeps the picker up to date, and calls `changed` whenever another model may be chosen. */
export async function watchModels(changed) {
  onKeyChange(refreshModels);
  addEventListener("online", refreshModels);
  picker.addEventListener("change", () => {
    keepChoice();
    allTabs.write("model", wanted);
    changed();
  });
  show([], "", changed);
  while (true) {
    const woken = new Promise((wake) => (pollNow = wake));
    try {
      const served = await new Client({ token: currentKey() }).models();
      const writers = served.filter(({ kind }) => (kind ?? "generate") === "generate");
      const awaited = served.length ? "a model that writes text" : "its model";
      show(writers, `Waiting for a worker to load ${awaited}`, changed);
    } catch (error) {
      if (error.code === "unauthorized") {
        await needKey();
        continue;
      }
      show([], error.message, changed);
    }
    const timer = setTimeout(pollNow, POLL_INTERVAL[models.length ? "serving" : "empty"]);
    await woken;
    clearTimeout(timer);
  }
}

function show(served, notice, changed) {
  document.querySelector("#notice").textContent = served.length ? "" : notice;
  const names = (list) => list.map((model) => [model.id, model.input_modalities]).join();
  const same = picker.length && names(served) === names(models);
  wanted ??= chosenModel()?.id;
  models = served;
  if (same) return; // or an open list would close
  const options = models.map(({ id }) => new Option(shortName(id), id, false, id === wanted));
  picker.replaceChildren(...(models.length ? options : [new Option("No model", "")]));
  picker.disabled = !models.length;
  changed();
}

/** A phone has no room for a model's owner or folder. */
function shortName(id) {
  const tail = (name) => name.split("/").findLast(Boolean);
  return models.filter((model) => tail(model.id) === tail(id)).length > 1 ? id : tail(id);
}
