// The settings panel and the theme.

import { allTabs } from "./storage.js";

// `slide` is a slider's range, step and resting place. The box beside it takes any allowed value.
const CONTROLS = [
  { name: "max_tokens", label: "Max tokens", min: 1, whole: true, start: 512, slide: [16, 2048, 16, 2048] },
  // A model that states no temperature gets 1, at which a small one rambles.
  { name: "temperature", label: "Temperature", min: 0, max: 100, start: 0.5, slide: [0, 2, 0.05, 1] },
  { name: "top_p", label: "Top-p", min: 0, max: 1, slide: [0, 1, 0.01, 1] },
  { name: "top_k", label: "Top-k", min: 0, whole: true, slide: [0, 100, 1, 0] },
  { name: "min_p", label: "Min-p", min: 0, max: 1, slide: [0, 1, 0.01, 0] },
  { name: "repetition_penalty", label: "Repetition penalty", min: 0.01, max: 100, slide: [1, 2, 0.01, 1] },
  { name: "seed", label: "Seed", min: 0, whole: true, blank: "random" },
];

const form = document.querySelector("#settings");
const panel = document.querySelector("#panel");

function addControl({ name, label, whole, start, slide, blank }) {
  const control = document.querySelector("#control").content.firstElementChild.cloneNode(true);
  const [caption, box, slider] = control.children;
  Object.assign(caption, { textContent: label, htmlFor: name });
  Object.assign(box, { id: name, name, placeholder: blank ?? "auto", defaultValue: start ?? "" });
  box.inputMode = whole ? "numeric" : "decimal";
  if (slide) {
    [slider.min, slider.max, slider.step] = slide;
    slider.addEventListener("input", () => (box.value = slider.value));
  } else {
    slider.remove();
  }
  form.querySelector("#controls").append(control);
}

/** A box's number: null if it is empty, NaN if it is wrong. A number input would read 0,7 as 7. */
function numberIn({ name, whole, min, max = Number.MAX_SAFE_INTEGER }) {
  const text = form.elements[name].value.normalize("NFKC").trim();
  if (!text) return null;
  const number = (whole ? /^\d+$/ : /^\d*[.,]?\d*$/).test(text) ? +text.replace(",", ".") : NaN;
  return number >= min && number <= max ? number : NaN;
}

function checkControls() {
  for (const control of CONTROLS) {
    const { name, label, whole, min, max, slide } = control;
    const box = form.elements[name];
    const number = numberIn(control);
    const rule = whole ? `up to 15 digits, from ${min} up` : `a number from ${min} to ${max}`;
    box.setCustomValidity(Number.isNaN(number) ? `${label} takes ${rule}.` : "");
    if (!slide) continue;
    const [low, high, , rest] = slide;
    const slider = box.nextElementSibling;
    slider.value = Number.isFinite(number) ? number : rest;
    slider.style.setProperty("--filled", `${(100 * (slider.value - low)) / (high - low)}%`);
  }
}

/** The system prompt and the options that are set. If one is wrong, shows it and gives null. */
export function readSettings() {
  if (!form.checkValidity()) {
    if (!form.checkVisibility()) panel.showPopover();
    form.reportValidity();
    return null;
  }
  const numbers = CONTROLS.map((control) => [control.name, numberIn(control)]);
  const options = Object.fromEntries(numbers.filter(([, number]) => number !== null));
  return { system: form.elements.system.value.trim(), options };
}

function load() {
  const stored = allTabs.read("settings", {});
  for (const name of ["system", ...CONTROLS.map((control) => control.name)]) {
    const field = form.elements[name];
    field.value = stored[name] ?? field.defaultValue;
  }
  checkControls();
}

CONTROLS.forEach(addControl);
load();
allTabs.watch("settings", load);
form.addEventListener("input", ({ target }) => {
  // Only the field that changed is written, since another tab may have changed the others.
  const { name, value } = target.type === "range" ? target.previousElementSibling : target;
  allTabs.write("settings", { ...allTabs.read("settings", {}), [name]: value });
  checkControls();
});
form.addEventListener("reset", () => {
  allTabs.write("settings", {});
  setTimeout(checkControls); // the event comes before the values change
});
form.addEventListener("submit", (event) => event.preventDefault());

// A browser lets the tap that closes a popover go on to what lies under it.
let closing = false;
addEventListener("pointerdown", ({ target }) => {
  closing = panel.matches(":popover-open") && !panel.contains(target);
});
for (const type of ["mousedown", "click"]) {
  const swallow = (event) => {
    if (!closing || !event.detail) return; // a key's click has no detail
    event.preventDefault();
    event.stopPropagation();
    panel.hidePopover();
  };
  addEventListener(type, swallow, { capture: true });
}

const root = document.documentElement;
root.style.colorScheme = allTabs.read("theme", "");
document.querySelector("#theme").addEventListener("click", () => {
  const [usual, other] = matchMedia("(prefers-color-scheme: dark)").matches
    ? ["dark", "light"]
    : ["light", "dark"];
  // Switching back follows the system again.
  root.style.colorScheme = (root.style.colorScheme || usual) === usual ? other : "";
  allTabs.write("theme", root.style.colorScheme);
});
