# Opens Redis to workers on other machines. Give an address on a private network only.
services:
  redis:
    ports: ["${REDIS_ADDRESS:?this machine's private address}:6379:6379"]
