// Shades text by the probability of its tokens, and shows their alternatives.

const tooltip = document.getElementById("alternatives");
const tokensOf = new WeakMap();
const MARGIN = 8;

/** Pairs a reply's tokens with its text, which may lag behind them or leave some out, such as <think>. */
export class Shader {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  #unfinished = []; // tokens that have spelled no whole character yet
  #spelled = ""; // what the tokens spell that has not been shown
  #owners = []; // the tokens behind each code unit of that

  add(tokens) {
    for (const token of tokens) {
      const text = this.#decoder.decode(Uint8Array.from(token.bytes ?? []), { stream: true });
      this.#unfinished.push(token);
      if (!text) continue;
      this.#spelled += text;
      this.#owners.push(...Array(text.length).fill(this.#unfinished));
      this.#unfinished = [];
    }
  }

  write(parent, text) {
    for (const [part, tokens] of this.#take(text)) {
      if (!tokens.length) {
        parent.append(part);
        continue;
      }
      const span = document.createElement("span");
      span.className = "token";
      span.textContent = part;
      span.tabIndex = parent.firstElementChild ? -1 : 0; // Tab reaches the first, and arrows the rest
      span.style.setProperty("--probability", tokens.reduce((joint, one) => joint * probability(one), 1));
      tokensOf.set(span, tokens);
      parent.append(span);
    }
  }

  /** Pairs of a part of the text and its tokens. Text that they do not spell gets all that are waiting. */
  #take(text) {
    const start = this.#spelled.startsWith(text) ? 0 : this.#spelled.lastIndexOf(text);
    const end = start < 0 ? this.#spelled.length : start + text.length;
    const owners = this.#owners.splice(0, end);
    this.#spelled = this.#spelled.slice(end);
    if (start < 0) return [[text, [...new Set(owners.flat()), ...this.#unfinished.splice(0)]]];
    const parts = Map.groupBy(text.split(""), (_, index) => owners[start + index]);
    return Array.from(parts, ([tokens, units]) => [units.join(""), tokens]);
  }
}

// JSON has null for minus infinity.
const probability = (token) => Math.exp(token.logprob ?? -Infinity);

function spelling({ token, bytes }) {
  try {
    const text = new TextDecoder("utf-8", { fatal: true }).decode(Uint8Array.from(bytes ?? []));
    return JSON.stringify(text || token);
  } catch {
    return bytes.map((byte) => `\\x${byte.toString(16).padStart(2, "0")}`).join("");
  }
}

function alternatives(chosen) {
  const isChosen = (token) => token.logprob === chosen.logprob && spelling(token) === spelling(chosen);
  const likeliest = chosen.top_logprobs ?? [];
  const table = document.createElement("table");
  for (const token of likeliest.some(isChosen) ? likeliest : [...likeliest, chosen]) {
    const row = table.insertRow();
    const percent = 100 * probability(token);
    row.classList.toggle("chosen", isChosen(token));
    row.insertCell().textContent = spelling(token);
    row.insertCell().textContent = percent < 0.1 ? "<0.1%" : `${percent.toFixed(1)}%`;
  }
  return table;
}

let described = null;

/** Shows the alternatives beside a token, and hides them for anything else. */
function describe(element) {
  described?.removeAttribute("aria-describedby");
  described = tokensOf.has(element) ? element : null;
  tooltip.hidden = !described;
  if (!described) return;
  element.setAttribute("aria-describedby", tooltip.id);
  tooltip.replaceChildren(...tokensOf.get(element).map(alternatives));
  place();
}

function place() {
  if (!described) return;
  tooltip.style.left = "0"; // to measure it where nothing squeezes it
  const { left, top, bottom } = described.getBoundingClientRect();
  const { width, height } = tooltip.getBoundingClientRect();
  const fitsBelow = bottom + height + 2 * MARGIN <= innerHeight;
  tooltip.style.left = `${Math.max(MARGIN, Math.min(left, innerWidth - width - MARGIN))}px`;
  tooltip.style.top = `${fitsBelow ? bottom + MARGIN : Math.max(MARGIN, top - height - MARGIN)}px`;
}

addEventListener("pointerover", (event) => describe(event.target));
addEventListener("focusin", (event) => describe(event.target));
addEventListener("focusout", () => describe(null));
addEventListener("scroll", place, { capture: true });
addEventListener("keydown", ({ key, target }) => {
  if (key === "Escape") describe(null);
  if (!tokensOf.has(target)) return;
  const next = { ArrowLeft: target.previousElementSibling, ArrowRight: target.nextElementSibling }[key];
  next?.focus();
});
