// The caller's thread in place of its process's one rank thread.
//
// Two threads that take turns are two for Linux to place, and it often leaves the rank threads of
// two processes on one core and their callers on another.
#pragma once

#include <functional>

#include "headrace/comm/threads.h"
#include "headrace/pipeline/runtime.h"

namespace headrace::pipeline {

/// As `ThreadGroup::run` with one rank: the job sees none of the caller's modes, and its waits call
/// `meanwhile`. It must run no Python, where Ctrl-C would be taken for the job's own failure.
void stand_in(const comm::ThreadGroup::Job& job, const std::function<void()>& meanwhile = [] {});

/// Also calls `meanwhile` between actions, every `kInterruptPeriod`.
Oversight for_stand_in(Oversight oversight, std::function<void()> meanwhile);

}  // namespace headrace::pipeline
