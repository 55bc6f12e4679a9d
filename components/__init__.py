"""The Gradio app. It is installed as `kvlens_app`, so its modules import one another relatively."""
