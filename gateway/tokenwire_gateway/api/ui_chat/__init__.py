"""A back end for `useChat` of the AI SDK."""
