// The conversation, its settings, and the form that sends a message.

import * as api from "./api.js";
import { Turn } from "./turn.js";

const byId = (id) => document.getElementById(id);
const transcript = byId("transcript");
const settings = byId("settings");
const draft = byId("draft");
const remembered = api.storage("localStorage");

let messages = [];
let underWay = null; // the AbortController of the reply that is streaming
let isScrollDue = false;

/** Call before a change. It measures once a frame, since a layout for each token falls behind a fast model. */
function keepEndInView() {
  if (isScrollDue) return;
  const { scrollTop, scrollHeight, clientHeight } = transcript;
  const wasAtEnd = scrollHeight - scrollTop - clientHeight < 8;
  isScrollDue = true;
  requestAnimationFrame(() => {
    isScrollDue = false;
    if (wasAtEnd && transcript.scrollTop >= scrollTop) transcript.scrollTop = transcript.scrollHeight;
  });
}

function requestFor(conversation) {
  const { system, logprobs, ...numbers } = Object.fromEntries(new FormData(settings));
  const given = Object.entries(numbers).filter(([, value]) => value !== "");
  return {
    messages: system.trim() ? [{ role: "system", content: system }, ...conversation] : conversation,
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    ...(logprobs && { logprobs: true, top_logprobs: 5 }),
  };
}

async function send(text) {
  const question = { role: "user", content: text };
  const turn = new Turn(text);
  const { signal } = setUnderWay(new AbortController());
  draft.value = "";
  showError(null);
  transcript.append(turn.element);
  transcript.scrollTop = transcript.scrollHeight;

  let hasFailed = false;
  try {
    for await (const chunk of api.chat(requestFor([...messages, question]), signal)) {
      keepEndInView();
      turn.add(chunk);
    }
  } catch (error) {
    hasFailed = !signal.aborted || turn.isEmpty;
    if (!signal.aborted) showError(error);
  }
  setUnderWay(null);

  if (!turn.element.isConnected) return; // a new chat has begun
  if (hasFailed) {
    turn.element.remove();
    draft.value = draft.value ? `${text}\n\n${draft.value}` : text;
  } else {
    keepEndInView();
    turn.finish();
    messages.push(question, turn.reply);
  }
}

function setUnderWay(controller) {
  if (document.activeElement.matches("#send, #stop")) draft.focus();
  byId("send").hidden = Boolean(controller);
  byId("stop").hidden = !controller;
  return (underWay = controller);
}

function showError(error) {
  const needsKey = error?.status === 401;
  byId("error").textContent = !error || (needsKey && !api.hasKey()) ? "" : error.message;
  byId("unlock").hidden = !needsKey;
  if (needsKey) byId("key").focus();
}

function showSettings(isShown) {
  keepEndInView();
  settings.hidden = !isShown;
  byId("show-settings").ariaExpanded = String(isShown);
}

function showModel({ model_alias, default_generation_settings: { n_ctx, params } }) {
  byId("status").textContent = `${model_alias} · ${n_ctx} tokens of context`;
  for (const name of ["temperature", "top_k", "top_p", "min_p", "repeat_penalty"]) {
    settings.elements[name].placeholder = params[name] == null ? "" : Number(params[name].toPrecision(6));
  }
}

async function connect() {
  try {
    await api.health();
    showModel(await api.props());
    showError(null);
    byId("send").disabled = false;
    draft.focus();
  } catch (error) {
    const statuses = { 401: "Needs an API key", 503: "Warming up…" };
    byId("status").textContent = statuses[error.status] ?? "Not connected";
    showError(error.status === 503 ? null : error);
    if (error.status !== 401) setTimeout(connect, 1000);
  }
}

for (const field of settings.elements) {
  const [key, property] = [`lamina.${field.name}`, field.type === "checkbox" ? "checked" : "value"];
  field[property] = remembered[key] ?? "";
  field.addEventListener("input", () => (remembered[key] = field[property] || ""));
}

byId("composer").addEventListener("submit", (event) => {
  event.preventDefault();
  if (underWay || byId("send").disabled || !draft.value.trim()) return;
  if (settings.checkValidity()) {
    send(draft.value);
  } else {
    showSettings(true);
    settings.reportValidity();
  }
});

draft.addEventListener("keydown", (event) => {
  // Safari has ended a composition before its Enter arrives, and tells only by this code.
  const isComposing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || isComposing) return;
  event.preventDefault();
  draft.form.requestSubmit();
});

byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  api.setKey(byId("key").value.trim());
  event.target.reset();
  connect();
});

byId("new-chat").addEventListener("click", () => {
  underWay?.abort();
  messages = [];
  transcript.replaceChildren();
  byId("error").textContent = "";
  draft.focus();
});

byId("stop").addEventListener("click", () => underWay?.abort());
byId("show-settings").addEventListener("click", () => showSettings(settings.hidden));

connect();
