// A product's back end: it keeps the key and mints tokens. No reply passes through it.

import { readFileSync } from "node:fs";
import { createServer } from "node:http";
import { buildSync } from "esbuild";

const { TOKENWIRE_URL = "http://127.0.0.1:8000", TOKENWIRE_API_KEY, PORT = 3000 } = process.env;
if (!TOKENWIRE_API_KEY) {
  console.error("Set TOKENWIRE_API_KEY to one of the gateway's keys: minting takes one.");
  process.exit(1);
}
const gateway = TOKENWIRE_URL.replace(/\/+$/, "");

const bundle = buildSync({
  entryPoints: [`${import.meta.dirname}/chat.jsx`],
  bundle: true,
  format: "esm",
  jsx: "automatic",
  minify: true,
  define: { GATEWAY_URL: JSON.stringify(gateway) },
  write: false,
});
const files = {
  "/": ["text/html", readFileSync(`${import.meta.dirname}/index.html`)],
  "/chat.js": ["text/javascript", bundle.outputFiles[0].text],
};

async function mintToken({ origin }) {
  try {
    const answer = await fetch(`${gateway}/v1/tokens`, {
      method: "POST",
      // With the page's origin, a gateway that won't let the page in says why. A browser hides it.
      headers: { authorization: `Bearer ${TOKENWIRE_API_KEY}`, ...(origin && { origin }) },
      // Your own login decides the subject. The claims bound what its holder can ask for.
      body: JSON.stringify({ subject: "ann", expires_in: 600, max_tokens: 1000 }),
    });
    return [answer.status, await answer.json()];
  } catch {
    return [502, { error: { message: `no gateway answers at ${gateway}` } }];
  }
}

createServer(async (request, response) => {
  const send = (status, type, body) => response.writeHead(status, { "content-type": type }).end(body);
  const [path] = request.url.split("?");
  if (request.method === "POST" && path === "/token") {
    const [status, body] = await mintToken(request.headers);
    send(status, "application/json", JSON.stringify(body));
  } else if (files[path]) {
    send(200, ...files[path]);
  } else {
    send(404, "text/plain", "Not found");
  }
}).listen(PORT, "127.0.0.1", () => console.log(`Open http://127.0.0.1:${PORT}`));
