// The JSON API. Addresses are relative, so the page works wherever the app is mounted.

const KEY = `sekisho-token:${location.pathname}`;

export const token = {
  get: () => sessionStorage.getItem(KEY),
  set: (value) => (value ? sessionStorage.setItem(KEY, value) : sessionStorage.removeItem(KEY)),
};

// An id of more than 15 digits would be rounded, and someone would approve a number that is not the call's.
export const parse = (text) =>
  JSON.parse(text, (_, value, context) =>
    Number.isInteger(value) && !Number.isSafeInteger(value) && context ? JSON.rawJSON(context.source) : value,
  );

async function request(path, options) {
  const headers = { "content-type": "application/json", ...(token.get() && { authorization: `Bearer ${token.get()}` }) };
  const response = await fetch(`api/${path}`, { headers, ...options }).catch(() => {
    throw new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  const refusal = (await response.json().catch(() => null))?.error;
  throw Object.assign(new Error(refusal?.message ?? `The server answered ${response.status}.`), { status: response.status });
}

export const get = async (path) => parse(await (await request(path)).text());

export const post = async (path, body = {}) => (await request(path, { method: "POST", body: JSON.stringify(body) })).json();

// EventSource cannot send a header, so the stream is read by hand.
export async function* events(runId, signal) {
  const response = await request(`runs/${runId}/events`, { signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines.filter((line) => line.startsWith("data: ")).map((line) => parse(line.slice(6)));
  }
}

export const newId = () => crypto.getRandomValues(new BigUint64Array(2)).reduce((id, part) => id + part.toString(36), "");
