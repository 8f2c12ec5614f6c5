LENDING_LINE = "the unused KV cache holds"  # llama.cpp logs it once, when a context starts to lend
