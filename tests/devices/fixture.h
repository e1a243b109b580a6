// Tests on the simulated accelerator, which fail if it has seen a hazard.
#pragma once

#include <gmock/gmock.h>

#include "tests/simulator/simulator.h"

namespace headrace::testing {

class Simulated : public ::testing::Test {
 protected:
  Simulated() { simulator::install(); }

  void TearDown() override {
    simulator::set_defects({});
    EXPECT_THAT(simulator::take_report().hazards, ::testing::IsEmpty());
  }
};

}  // namespace headrace::testing
