// The server's routes. URLs are relative, so that the page works under a proxy's prefix.

class Refusal extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/** A browser may deny storage, and then nothing outlasts the page. */
export function storage(name) {
  try {
    return window[name] ?? {};
  } catch {
    return {};
  }
}

const session = storage("sessionStorage");

export const hasKey = () => Boolean(session.laminaKey);

export function setKey(key) {
  session.laminaKey = key;
}

async function request(url, options = {}) {
  const headers = { ...options.headers, ...(hasKey() && { Authorization: `Bearer ${session.laminaKey}` }) };
  const response = await fetch(url, { ...options, headers }).catch((cause) => {
    throw new Error("The server cannot be reached.", { cause });
  });
  if (response.ok) return response;
  const body = await response.json().catch(() => null); // a proxy's own errors are no JSON
  throw new Refusal(body?.error?.message ?? `The server answered ${response.status}.`, response.status);
}

export const health = () => request("health");

export const props = async () => (await request("props")).json();

/** The chunks of a streamed reply. */
export async function* chat(body, signal) {
  const response = await request("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true, timings_per_token: true }),
    signal,
  });
  for await (const line of lines(response.body)) {
    if (!line.startsWith("data:")) continue;
    const data = line.slice("data:".length).trim();
    if (data === "[DONE]") return;
    const chunk = JSON.parse(data);
    if (chunk.error) throw new Refusal(chunk.error.message);
    yield chunk;
  }
  throw new Error("The connection ended before the reply did.");
}

/** They end where the stream ends or breaks. */
async function* lines(stream) {
  const reader = stream.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  while (true) {
    const { done, value } = await reader.read().catch(() => ({ done: true }));
    if (done) return;
    const complete = (rest + value).split("\n");
    rest = complete.pop();
    yield* complete;
  }
}
