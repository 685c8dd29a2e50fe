#include <gtest/gtest.h>

#include <string>

#include "tempra/tempra.h"

namespace {

std::string field(int number, const std::string& content) {
  return std::string{static_cast<char>(number << 3 | 2), static_cast<char>(content.size())} +
         content;
}

/// y = Gather(x, i), with x float32[n] and i int64[2].
std::string model() {
  auto value = [](const char* name, char dtype, const std::string& dim) {
    return field(1, name) + field(2, field(1, std::string{8, dtype} + field(2, field(1, dim))));
  };
  std::string node = field(1, "x") + field(1, "i") + field(2, "y") + field(4, "Gather");
  std::string graph = field(1, node) + field(11, value("x", 1, field(2, "n"))) +
                      field(11, value("i", 7, "\x08\x02")) + field(12, value("y", 1, "\x08\x02"));
  return field(7, graph) + field(8, "\x10\x11");
}

class CApi : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_EQ(tempra_options_create(&options_), 0);
    ASSERT_EQ(tempra_options_set(options_, "device", "cpu"), 0);
    const int64_t ends[] = {1, 3, 4};
    ASSERT_EQ(tempra_options_add_shape(options_, "x", 1, &ends[0], &ends[1], &ends[2]), 0);
    ASSERT_EQ(tempra_build_bytes(model().data(), model().size(), options_, &engine_), 0)
        << tempra_last_error();
    ASSERT_EQ(tempra_tensors_create(&inputs_), 0);
    ASSERT_EQ(tempra_tensors_set(inputs_, "x", TEMPRA_FLOAT32, 1, &ends[1], x_, nullptr), 0);
    ASSERT_EQ(tempra_tensors_set(inputs_, "i", TEMPRA_INT64, 1, &kTwo, i_, "cpu"), 0);
  }

  void TearDown() override {
    tempra_engine_destroy(engine_);
    tempra_tensors_destroy(inputs_);
    tempra_options_destroy(options_);
  }

  static void expect_failure(int status, int code, const char* cause) {
    EXPECT_EQ(status, code);
    EXPECT_NE(std::string(tempra_last_error()).find(cause), std::string::npos)
        << tempra_last_error();
  }

  static constexpr int64_t kTwo = 2;
  float x_[3] = {10, 20, 30};
  int64_t i_[2] = {2, 0};
  tempra_options* options_ = nullptr;
  tempra_engine* engine_ = nullptr;
  tempra_tensors* inputs_ = nullptr;
};

TEST_F(CApi, DescribesAnEngine) {
  const tempra_tensors* inputs = tempra_engine_inputs(engine_);
  EXPECT_STREQ(tempra_tensors_at(inputs, 0)->name, "x");
  EXPECT_EQ(tempra_tensors_at(inputs, 0)->shape[0], -1);
  EXPECT_EQ(tempra_tensors_find(inputs, "i")->dtype, TEMPRA_INT64);
  EXPECT_EQ(tempra_tensors_at(inputs, 2), nullptr);
  EXPECT_STREQ(tempra_engine_device(engine_), "cpu");
  const char* json = nullptr;
  ASSERT_EQ(tempra_engine_inspect(engine_, &json), 0);
  EXPECT_NE(std::string(json).find(R"("max":[4])"), std::string::npos);
}

TEST_F(CApi, OutputsOutliveTheirEngine) {
  const std::string path = testing::TempDir() + "c_api.tempra";
  tempra_engine* loaded = nullptr;
  tempra_tensors* outputs = nullptr;
  ASSERT_EQ(tempra_engine_save(engine_, path.c_str()), 0);
  expect_failure(tempra_load(path.c_str(), options_, &loaded), TEMPRA_ERROR_INVALID_ARGUMENT,
                 "are fixed");
  ASSERT_EQ(tempra_load(path.c_str(), nullptr, &loaded), 0);
  std::remove(path.c_str());
  ASSERT_EQ(tempra_engine_run(loaded, inputs_, &outputs), 0);
  tempra_engine_destroy(loaded);
  const tempra_tensor* y = tempra_tensors_find(outputs, "y");
  ASSERT_EQ(tempra_tensors_set(outputs, "y", TEMPRA_FLOAT32, 1, &kTwo, y->data, nullptr), 0);
  ASSERT_EQ(y->bytes, 8);
  EXPECT_EQ(static_cast<float*>(y->data)[0], 30);
  EXPECT_EQ(static_cast<float*>(y->data)[1], 10);
  tempra_tensors_destroy(outputs);
}

TEST_F(CApi, EnqueuesIntoTheCallersMemory) {
  float y[2] = {};
  tempra_context* context = nullptr;
  tempra_tensors* outputs = nullptr;
  tempra_run* run = nullptr;
  ASSERT_EQ(tempra_context_create(engine_, nullptr, &context), 0);
  ASSERT_EQ(tempra_tensors_create(&outputs), 0);
  ASSERT_EQ(tempra_tensors_set(outputs, "y", TEMPRA_FLOAT32, 1, &kTwo, y, nullptr), 0);
  ASSERT_EQ(tempra_context_enqueue(context, inputs_, outputs, &run), 0);
  EXPECT_EQ(tempra_run_wait(run), 0);
  EXPECT_EQ(y[0], 30);
  tempra_run_destroy(run);

  i_[0] = 7;
  ASSERT_EQ(tempra_context_enqueue(context, inputs_, outputs, &run), 0);
  tempra_context_destroy(context);
  expect_failure(tempra_run_wait(run), TEMPRA_ERROR_INVALID_ARGUMENT, "index");
  tempra_run_destroy(run);
  tempra_tensors_destroy(outputs);
}

TEST_F(CApi, EachFailureHasItsCodeAndCause) {
  constexpr int kWrong = TEMPRA_ERROR_INVALID_ARGUMENT;
  tempra_engine* engine = engine_;
  expect_failure(tempra_load("/no/such.tempra", nullptr, &engine), TEMPRA_ERROR_IO, "such.tempra");
  EXPECT_EQ(engine, nullptr);
  expect_failure(tempra_build_bytes("ftrt", 4, nullptr, &engine), TEMPRA_ERROR_INVALID_MODEL,
                 "TensorRT plan");
  expect_failure(tempra_build(nullptr, nullptr, &engine), kWrong, "path is NULL");
  expect_failure(tempra_engine_run(engine_, inputs_, nullptr), kWrong, "NULL");
  expect_failure(tempra_options_set(options_, "speed", "1"), kWrong, "no option 'speed'");
  expect_failure(tempra_options_set(options_, "threads", "2x"), kWrong,
                 "threads: expected a number");
  expect_failure(tempra_options_set(options_, "retune", "maybe"), kWrong, "'maybe'");
  expect_failure(tempra_set_setting("max_threads", "0"), kWrong, "max_threads");
  expect_failure(tempra_tensors_set(inputs_, "x", 99, 1, &kTwo, x_, nullptr), kWrong, "99");
  expect_failure(tempra_tensors_set(inputs_, "x", 1, 1, &kTwo, nullptr, nullptr), kWrong,
                 "data is NULL");
  expect_failure(tempra_tensors_set(inputs_, "x", 1, 1, nullptr, x_, nullptr), kWrong, "NULL");
  expect_failure(tempra_tensors_set(inputs_, "x", 8, 1, &kTwo, x_, nullptr),
                 TEMPRA_ERROR_UNSUPPORTED, "C++ API");
  ASSERT_EQ(tempra_options_set(options_, "memory_limit", "1"), 0);
  expect_failure(tempra_build_bytes(model().data(), model().size(), options_, &engine),
                 TEMPRA_ERROR_OUT_OF_MEMORY, "limit");
}

}  // namespace
