// The value is the address of a feed. Each of its frames holds new values for live panels, by name.
const LOST = '<div class="notice error" role="alert">The connection to the server was lost. Run again.</div>';
let source;

function show(panels) {
  for (const [name, detail] of Object.entries(panels)) {
    dispatchEvent(new CustomEvent(`kvlens-frame-${name}`, { detail }));
  }
}

function end() {
  source.close(); // or the browser would connect again
  trigger("stop");
}

watch("value", () => {
  source?.close();
  if (!props.value) return;
  source = new EventSource(props.value);
  source.onmessage = (event) => {
    const { panels, finished } = JSON.parse(event.data);
    show(panels);
    if (finished) end();
  };
  source.onerror = () => {
    show({ [noticeName]: LOST });
    end();
  };
});
