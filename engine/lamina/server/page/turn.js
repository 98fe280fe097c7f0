import { Shader } from "./tokens.js";

/** A question and its reply. All text goes in as text nodes, so none of it is read as HTML. */
export class Turn {
  element = document.getElementById("turn").content.firstElementChild.cloneNode(true);
  reply = { role: "assistant", content: "" };
  #shader = new Shader();
  #timings = {};
  #finishReason = null;

  constructor(question) {
    this.#part(".question").textContent = question;
    this.element.ariaBusy = "true";
  }

  get isEmpty() {
    return !this.reply.content && !this.reply.reasoning_content;
  }

  add(chunk) {
    const { delta, logprobs, finish_reason } = chunk.choices?.[0] ?? {};
    this.#shader.add(logprobs?.content ?? []);
    if (delta?.reasoning_content) {
      this.reply.reasoning_content = (this.reply.reasoning_content ?? "") + delta.reasoning_content;
      this.#part("details").hidden = false;
      this.#shader.write(this.#part(".reasoning"), delta.reasoning_content);
    }
    if (delta?.content) {
      this.reply.content += delta.content;
      this.#shader.write(this.#part(".answer"), delta.content);
    }
    this.#finishReason ??= finish_reason;
    Object.assign(this.#timings, chunk.timings);
    this.#showSpeed();
  }

  finish() {
    const note = this.#finishReason === "length" ? "cut off at the token limit" : "";
    this.element.ariaBusy = "false";
    this.#showSpeed(this.#finishReason ? note : "stopped");
  }

  #showSpeed(note) {
    const { cache_n, prompt_n, prompt_per_second, predicted_n, predicted_per_second } = this.#timings;
    const parts = [
      prompt_n && `prompt ${pace(prompt_n, prompt_per_second)}`,
      cache_n && `${cache_n} cached`,
      predicted_n && `output ${pace(predicted_n, predicted_per_second)}`,
      note,
    ];
    this.#part(".speed").textContent = parts.filter(Boolean).join(" · ");
  }

  #part(selector) {
    return this.element.querySelector(selector);
  }
}

function pace(count, rate) {
  const tokens = `${count} ${count === 1 ? "token" : "tokens"}`;
  return rate ? `${tokens} at ${rate.toFixed(rate < 100 ? 1 : 0)}/s` : tokens;
}
