// What rests on how Gradio's front end works inside. Check each part when Gradio is upgraded.

// Gradio's loading indicator leaves a timer running at 60 frames a second for as long as the page is open.
// That takes a core from the decoding on the same machine, so any endless chain of frames is slowed down.
(() => {
  const request = requestAnimationFrame.bind(window);
  let depth = 0; // how many frames in a row have led to the one being drawn
  window.requestAnimationFrame = (callback) => {
    const own = depth + 1;
    const run = (time) => {
      depth = own;
      try {
        callback(time);
      } finally {
        depth = 0;
      }
    };
    return own > 120 ? (setTimeout(() => request(run), 1000), 0) : request(run);
  };
})();

// A menu opens itself a moment after any key, even the Tab that has just left it.
addEventListener(
  "keydown",
  (event) => ["Tab", "Shift"].includes(event.key) && event.target.role === "combobox" && event.stopPropagation(),
  true,
);

// A slider's box drops a typed k, which would turn 1k into 1.
addEventListener("keydown", (event) => {
  if (event.target.type !== "number" || event.key?.toLowerCase() !== "k" || event.ctrlKey || event.metaKey) return;
  event.target.value = Math.round(event.target.value * 1000);
  event.target.dispatchEvent(new Event("input", { bubbles: true }));
});

const gradioPrivate = {
  // Where the app is served, which may be under a proxy's prefix. Gradio's own host may be the proxy's backend.
  root: () => new URL(window.gradio_config.root || "/", location.href).pathname.replace(/\/$/, ""),

  // On a ZeroGPU Space, the Hub's page around this one gives the headers that say whose quota pays.
  quotaHeaders: () =>
    new Promise((resolve) => {
      if (!window.supports_zerogpu_headers) return resolve({});
      const channel = new MessageChannel();
      channel.port1.onmessage = ({ data }) => resolve(data);
      parent.postMessage("zerogpu-headers", "https://huggingface.co", [channel.port2]);
      setTimeout(() => resolve({}), 2000);
    }),
};
