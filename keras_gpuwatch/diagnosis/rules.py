from keras_gpuwatch.record.report import Report
def diagnose(report: Report) -> Report:
    return report
