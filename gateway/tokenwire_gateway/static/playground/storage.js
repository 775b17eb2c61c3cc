// What outlives a reload. Storage can be full or forbidden, and the page must still work.

function shelf(storage) {
  return {
    read(name, fallback) {
      try {
        return JSON.parse(storage().getItem(`tokenwire.${name}`)) ?? fallback;
      } catch {
        return fallback;
      }
    },
    write(name, value) {
      try {
        storage().setItem(`tokenwire.${name}`, JSON.stringify(value));
      } catch (error) {
        console.warn(`${name} won't outlive a reload`, error);
      }
    },
    /** Calls `changed` when another tab writes it. */
    watch(name, changed) {
      addEventListener("storage", ({ key }) => key === `tokenwire.${name}` && changed());
    },
  };
}

export const thisTab = shelf(() => sessionStorage);
export const allTabs = shelf(() => localStorage);
