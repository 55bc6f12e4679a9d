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
