// A user's onnxruntime operator for the node theirs::Twice.

#define ORT_API_MANUAL_INIT
#include <onnxruntime_lite_custom_op.h>

static void twice(const Ort::Custom::Tensor<float>& x, Ort::Custom::Tensor<float>& y) {
  float* output = y.Allocate(x.Shape());
  for (int64_t i = 0; i < x.NumberOfElement(); ++i) output[i] = 2 * x.Data()[i];
}

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* api) {
  Ort::InitApi(api->GetApi(ORT_API_VERSION));
  static const Ort::CustomOpDomain& domain = []() -> Ort::CustomOpDomain& {
    auto* result = new Ort::CustomOpDomain("theirs");  // sessions point to it until the process ends
    result->Add(Ort::Custom::CreateLiteCustomOp("Twice", "CPUExecutionProvider", twice));
    return *result;
  }();
  return Ort::GetApi().AddCustomOpDomain(options, domain);
}
