// The rules of device choice, on machines that are made up.
#include "device/choice.h"

#include "plugins/harness.h"

namespace tempra::test {
namespace {

using device::Present;
using Machine = std::vector<Present>;

Present gpu(int index, const char* name, const char* architecture, bool current = false) {
  bool portable = std::string_view(architecture) >= "sm_80";
  return {{"cuda", index}, name, architecture, portable ? "sm_80+" : "", false, current};
}

/// The logical index, or -1.
int chosen(const device::Wanted& wanted, const Machine& machine) {
  auto place = device::choose(wanted, machine);
  return place ? machine[*place].id.index : -1;
}

TEST(Choice, TheSameNameComesFirst) {
  Machine machine = {gpu(0, "A30", "sm_80", true), gpu(1, "A30", "sm_80"), gpu(2, "A100", "sm_80")};
  EXPECT_EQ(chosen({{"cuda", 1}, "A100", "sm_80"}, machine), 2);
}

TEST(Choice, AnotherNameOfTheArchitectureWillDo) {
  Machine machine = {gpu(0, "H100", "sm_90"), gpu(1, "A30", "sm_80")};
  EXPECT_EQ(chosen({{"cuda", 0}, "A100", "sm_80"}, machine), 1);
}

TEST(Choice, ThenTheCurrentDeviceThenTheRecordedIdThenTheLowest) {
  Machine machine = {gpu(3, "A100", "sm_80"), gpu(2, "A100", "sm_80", true),
                     gpu(1, "A100", "sm_80"), gpu(0, "T4", "sm_75")};
  EXPECT_EQ(chosen({{"cuda", 3}, "A100", "sm_80"}, machine), 2);
  machine[1].current = false;
  machine[3].current = true;
  EXPECT_EQ(chosen({{"cuda", 3}, "A100", "sm_80"}, machine), 3);
  EXPECT_EQ(chosen({{"cuda", 0}, "A100", "sm_80"}, machine), 1);
  EXPECT_EQ(chosen({{"cuda", 7}, "A100", "sm_80"}, machine), 1);
}

TEST(Choice, AHardwareCompatiblePlanRunsOnItsFamily) {
  device::Wanted portable{{"cuda", 0}, "H100", "sm_80+"};
  EXPECT_EQ(chosen(portable, {gpu(0, "T4", "sm_75", true), gpu(1, "L4", "sm_89")}), 1);
  EXPECT_EQ(chosen(portable, {gpu(0, "L4", "sm_89"), gpu(1, "H100", "sm_90")}), 1);
  EXPECT_EQ(chosen(portable, {gpu(0, "T4", "sm_75")}), -1);
}

TEST(Choice, NoOtherArchitectureOrKindMatches) {
  device::Wanted hopper{{"cuda", 0}, "H100", "sm_90"};
  EXPECT_EQ(chosen(hopper, {gpu(0, "H100", "sm_89"), {{"cuda", 1}, "B200", "sm_100", "sm_80+"}}),
            -1);
  EXPECT_EQ(chosen(hopper, {{{"opencl", 0}, "H100", "sm_90"}}), -1);
  EXPECT_EQ(chosen(hopper, {}), -1);
  EXPECT_EQ(chosen({{"cuda", 0}, "", ""}, {gpu(0, "T4", "sm_75")}), -1);
}

TEST(Choice, AnAcceleratorMustAlsoHaveTheName) {
  auto dla = [](int index, const char* name, const char* architecture) {
    return Present{{"dla", index}, name, architecture, "", true};
  };
  Machine machine = {dla(0, "Xavier", "7.2"), dla(1, "Orin NX", "8.7"), dla(2, "Orin", "8.7"),
                     gpu(0, "Orin", "8.7")};
  EXPECT_EQ(chosen({{"dla", 0}, "Orin", "8.7"}, machine), 2);
  EXPECT_EQ(chosen({{"dla", 0}, "Xavier", "7.2"}, machine), 0);
  EXPECT_EQ(chosen({{"dla", 1}, "Orin AGX", "8.7"}, machine), -1);
  EXPECT_EQ(chosen({{"dla", 1}, "Orin", "7.2"}, machine), -1);
}

TEST(Choice, ANameIsOnlyText) {
  const char* odd = "A100%*,:\"\\\n\xff [x]";
  Machine machine = {gpu(0, "A100", "sm_80", true), gpu(1, "A100%*", "sm_80"),
                     gpu(2, odd, "sm_80")};
  EXPECT_EQ(chosen({{"cuda", 0}, odd, "sm_80"}, machine), 2);
  EXPECT_EQ(chosen({{"cuda", 1}, "*", "sm_80"}, machine), 0);
}

std::string arranged(const device::Visibility& visibility) {
  return join(device::arrange("cuda", 3, visibility), " ", [](const device::Part& part) {
    return part.share == 0 ? std::to_string(part.physical)
                           : fmt::format("{}/{}", part.physical, part.share);
  });
}

TEST(Arrangement, ChoosesReordersSplitsAndCaps) {
  EXPECT_EQ(arranged({}), "0 1 2");
  EXPECT_EQ(arranged({"cuda:2,opencl:9,cuda:0"}), "2 0");
  EXPECT_EQ(arranged({"opencl:0", "", "opencl=0"}), "0 1 2");
  EXPECT_EQ(arranged({"cuda:2,cuda:0", "cuda:2=5+7,cuda:1=3"}), "2/5 2/7 0");
  EXPECT_EQ(arranged({"", "cuda:1=5+7", "cuda=2"}), "0 1/5");
  EXPECT_EQ(arranged({"", "", "cuda=0"}), "");
  EXPECT_THAT(error_of(ErrorCode::invalid_argument, [] { arranged({"cuda:3"}); }),
              AllOf(HasSubstr("cuda:3"), HasSubstr("only 3")));
  error_of(ErrorCode::invalid_argument, [] { arranged({"", "cuda:3=5"}); });
  error_of(ErrorCode::invalid_argument, [] { arranged({"", "cpu=5+5"}); });
}

}  // namespace
}  // namespace tempra::test
