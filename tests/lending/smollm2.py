"""The chats that take llama-server's cache through every change of tier."""

FLAGS = ["-fitt", "0", "-fa", "on", "--no-repack", "-t", "2", "-lv", "4"]
REPLY_TOKENS = 12


def chat(*messages):
    roles = ["user", "assistant"] * len(messages)
    said = (
        f"<|im_start|>{r}\n{text}<|im_end|>\n" for r, text in zip(roles, messages, strict=False)
    )
    return "".join(said) + "<|im_start|>assistant\n"


def story(n_sentences):
    return " ".join(f"Box {n} holds {3 * n} red apples." for n in range(11, 11 + n_sentences))


def turns(context):
    """A sentence of the story takes about 12 tokens."""
    boxes = story((context - 100) // 12) + " What do the boxes hold?"
    france = ("What is the capital of France?", "The capital of France is Paris.")
    fruit = story(context // 42) + " Which fruit?"
    return {
        "a short chat": [chat(france[0])],
        "a chat that fills the context": [chat(boxes)],
        "a new short chat": [chat("Name the largest planet.")],
        "the long chat again": [chat(boxes, "Apples.", "Colour?")],
        "back to the cached short chat": [chat(*france, "And the capital of Italy?")],
        "two chats at once": [chat("Count from one to ten."), chat(fruit)],
    }
