// Prints what the module at the given path offers, one fact to a line.
const module = await import(process.argv[2]);
const facts = new Set(Object.keys(module));

// Options are known by their being read.
const noting = (name, options) =>
  new Proxy(options, {
    get(target, key) {
      facts.add(`${name}({${String(key)}})`);
      return target[key];
    },
  });

function members(name, object) {
  for (const each of [object, Object.getPrototypeOf(object)]) {
    for (const key of Reflect.ownKeys(each)) facts.add(`${name}.${key.description ?? key}`);
  }
}

class NeverOpens extends EventTarget {
  close() {}
}

const client = new module.Client(noting("Client", { url: process.argv[3], WebSocket: NeverOpens }));
members("Client", client);
members("Stream", client.generate({ prompt: "Hi" }, noting("Client.generate", {})));
client.attach("a", noting("Client.attach", {}));
members("TokenwireError", new module.TokenwireError(noting("TokenwireError", { message: "" })));
console.log([...facts].join("\n"));
process.exit();
