#pragma once

#include "setup.h"

// Plays `steps` on a real load, and tells what each did. fitcheck/engine/sessions.py gives the types.
common_json play(const arguments & args, const std::string & steps);
