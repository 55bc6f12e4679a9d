"""What a Hugging Face Space runs, and `python app.py` in a checkout."""

from components.launch import launch

if __name__ == "__main__":
    launch()
