// Headrace's public interface, which docs/reference-cpp.md lists. Any other name is internal.
// Only comm/mpi.h is included apart, since it needs MPI.
#pragma once

#include "headrace/base/error.h"
#include "headrace/base/version.h"
#include "headrace/checkpoint/plain.h"
#include "headrace/comm/c10d.h"
#include "headrace/comm/group.h"
#include "headrace/comm/mesh.h"
#include "headrace/compile/compile.h"
#include "headrace/pipeline/pipeline.h"
#include "headrace/pipeline/skip.h"
#include "headrace/pipeline/stage_backward.h"
#include "headrace/schedule/choose.h"
#include "headrace/schedule/clock.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/schedule.h"
#include "headrace/schedule/trace.h"
#include "headrace/shard/auto_sharding.h"
#include "headrace/shard/shard.h"
