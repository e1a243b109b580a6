// Headrace's public interface. Headers that this one does not include are internal.
#pragma once

#include "headrace/base/error.h"
#include "headrace/base/version.h"
#include "headrace/checkpoint/plain.h"
#include "headrace/compile/compile.h"
#include "headrace/pipeline/pipeline.h"
#include "headrace/pipeline/skip.h"
#include "headrace/pipeline/stage_backward.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/schedule.h"
#include "headrace/schedule/trace.h"
