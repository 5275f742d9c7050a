"use strict";
// Shows the view that the address names, as in `#ELEMENT?KEY=VALUE`. The keys are its tables' and charts' choices.
// Names come from users' files, so they only ever become text nodes.

// For each selector, a function that sets such an element up, and returns the function that applies the choices to it.
const WIDGETS = new Map();
const appliers = new WeakMap();

function add(parent, tag, attributes = {}, text = "") {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const element = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.textContent = text;
  return parent.appendChild(element);
}

function address() {
  const [id, query] = location.hash.slice(1).split("?");
  return { id, choices: new URLSearchParams(query) };
}

// Puts a choice into the address, which then leads to the widget's section, and applies it.
function choose(widget, key, value) {
  const { choices } = address();
  if (value === "") choices.delete(key);
  else choices.set(key, value);
  history.replaceState(null, "", `#${widget.closest("[id]").id}?${choices}`.replace(/\?$/, ""));
  appliers.get(widget)(choices);
}

// Of views that stand side by side, the one with the target is shown, or else the one that was, or else the first.
function route() {
  const { id, choices } = address();
  const target = document.getElementById(id) ?? document.querySelector("header");
  for (const parent of new Set([...document.querySelectorAll(".view")].map((view) => view.parentElement))) {
    const views = [...parent.querySelectorAll(":scope > .view")];
    const shown = views.find((view) => view.contains(target)) ?? views.find((view) => view.matches(".shown")) ?? views[0];
    for (const view of views) view.classList.toggle("shown", view === shown);
  }
  for (const [selector, setUp] of WIDGETS) {
    for (const widget of document.querySelectorAll(`${selector}[data-key]:not(.view:not(.shown) *)`)) {
      if (!appliers.has(widget)) appliers.set(widget, setUp(widget));
      appliers.get(widget)(choices);
    }
  }
  if (target.id) {
    target.tabIndex = -1;
    target.focus({ preventScroll: true });
    target.scrollIntoView();
  }
}

addEventListener("DOMContentLoaded", route);
addEventListener("hashchange", route);
