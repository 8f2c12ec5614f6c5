#pragma once

#include "setup.h"

// Runs --fit. With `upstream`, it is llama.cpp's unpatched fit.cpp that runs.
common_json fit(const arguments & args, bool as_server, bool upstream);

// A test load of the placement that the arguments state: its memory, and where each tensor went.
common_json inspect(const arguments & args, bool as_server, bool with_trace);

// A test load with lending: its tiers, and a trace of each that serves one of these depths.
common_json lending(const arguments & args, const std::vector<uint32_t> & depths);

// A real load, a prefill of one whole batch and one decoded token: what was allocated, and the logits.
common_json run(const arguments & args);

// Sends llama.cpp's errors to stderr and drops the rest of its log.
void capture_log();
