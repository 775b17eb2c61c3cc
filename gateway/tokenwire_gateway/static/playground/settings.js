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

function addControl({ name, label, min, max, whole, start, slide, blank }) {
  const control = document.querySelector("#control").content.firstElementChild.cloneNode(true);
  const [caption, box, slider] = control.children;
  Object.assign(caption, { textContent: label, htmlFor: name });
  Object.assign(box, { id: name, name, min, max: max ?? Number.MAX_SAFE_INTEGER });
  Object.assign(box, { step: whole ? 1 : "any", placeholder: blank ?? "auto" });
  box.defaultValue = start ?? "";
  if (slide) {
    [slider.min, slider.max, slider.step] = slide;
    slider.addEventListener("input", () => (box.value = slider.value));
  } else {
    slider.remove();
  }
  form.querySelector("#controls").append(control);
}

function changed() {
  for (const { name, slide } of CONTROLS.filter((control) => control.slide)) {
    const [low, high, , rest] = slide;
    const box = form.elements[name];
    const slider = box.nextElementSibling;
    slider.value = box.value || rest;
    slider.style.setProperty("--filled", `${(100 * (slider.value - low)) / (high - low)}%`);
  }
  // FormData leaves the system prompt out while it is disabled.
  const system = form.elements.system.value;
  allTabs.write("settings", { ...Object.fromEntries(new FormData(form)), system });
}

/** The system prompt and the options that are set. If one is wrong, shows it and gives null. */
export function readSettings() {
  if (!form.checkValidity()) {
    if (!form.checkVisibility()) panel.showPopover();
    form.reportValidity();
    return null;
  }
  const boxes = CONTROLS.map(({ name }) => form.elements[name]).filter((box) => box.value);
  const options = Object.fromEntries(boxes.map((box) => [box.name, box.valueAsNumber]));
  return { system: form.elements.system.value.trim(), options };
}

CONTROLS.forEach(addControl);
for (const [name, value] of Object.entries(allTabs.read("settings", {}))) {
  if (form.elements[name]) form.elements[name].value = value;
}
changed();
form.addEventListener("input", changed);
form.addEventListener("reset", () => setTimeout(changed)); // it fires before the values change
form.addEventListener("submit", (event) => event.preventDefault());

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
